"""Hooks that stop training on what the evaluations so far have found."""

import math
import operator
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from estimator_heads.runner import events
from estimator_heads.runner.estimator import Estimator

_train = tf.compat.v1.train


class _EarlyStopping(_train.SessionRunHook):  # type: ignore[misc, name-defined]
    """The chief decides. Asynchronous workers learn of it through a flag that is never saved."""

    def __init__(self, estimator: Estimator, should_stop: Callable[[], bool], timer: Any) -> None:
        self._config, self._should_stop, self._timer = estimator.config, should_stop, timer

    def begin(self) -> None:
        self._timer.reset()
        self._fetches = {"step": _train.get_global_step()}
        self._clear = self._raise = tf.no_op()
        if self._config.num_ps_replicas:
            flag = tf.compat.v1.Variable(False, name="stop_early", trainable=False, collections=[])
            self._clear, self._raise = flag.initializer, flag.assign(True)
            is_set = tf.compat.v1.is_variable_initialized(flag)
            self._fetches["stopped"] = tf.cond(is_set, flag.read_value, lambda: tf.constant(False))

    def after_create_session(self, session: Any, coord: Any) -> None:
        if self._config.is_chief:
            session.run(self._clear)

    def before_run(self, run_context: Any) -> Any:
        return _train.SessionRunArgs(self._fetches)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        step = run_values.results["step"]
        if self._config.is_chief and self._timer.should_trigger_for_step(step):
            self._timer.update_last_triggered_step(step)
            if self._should_stop():
                tf.get_logger().info("Stopping early at step %d.", step)
                run_context.session.run(self._raise)
                run_context.request_stop()
        elif run_values.results.get("stopped"):
            run_context.request_stop()


def make_early_stopping_hook(
    estimator: Estimator,
    should_stop_fn: Callable[[], bool],
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> Any:
    """A hook that stops every trainer once `should_stop_fn()` is true on the chief.

    Example:
        `make_early_stopping_hook(estimator, lambda: time.time() > deadline)`
    """
    if (run_every_secs is None) == (run_every_steps is None):
        raise ValueError(
            "One of run_every_secs and run_every_steps must be None, and only one, got "
            f"{run_every_secs} and {run_every_steps}."
        )
    timer = _train.SecondOrStepTimer(run_every_secs, run_every_steps)
    return _EarlyStopping(estimator, should_stop_fn, timer)


def stop_if_higher_hook(
    estimator: Estimator, metric_name: str, threshold: float, *when: Any, **options: Any
) -> Any:
    """Stops once an evaluation's metric is above `threshold`.

    All four hooks go on to take `eval_dir`, `min_steps` (earlier evaluations are passed over),
    `run_every_secs` and `run_every_steps`.

    Example:
        `TrainSpec(input_fn, hooks=[stop_if_higher_hook(estimator, "accuracy", 0.95)])`
    """

    def passed(values: dict[int, float]) -> bool:
        return any(value > threshold for value in values.values())

    return _watching(estimator, metric_name, passed, *when, **options)


def stop_if_lower_hook(
    estimator: Estimator, metric_name: str, threshold: float, *when: Any, **options: Any
) -> Any:
    """`stop_if_higher_hook`, for a metric that falls below `threshold`."""

    def passed(values: dict[int, float]) -> bool:
        return any(value < threshold for value in values.values())

    return _watching(estimator, metric_name, passed, *when, **options)


def stop_if_no_increase_hook(
    estimator: Estimator,
    metric_name: str,
    max_steps_without_increase: int,
    *when: Any,
    **options: Any,
) -> Any:
    """Stops once a metric has gone that many steps without a new maximum."""
    stalled = _stalled(operator.gt, max_steps_without_increase)
    return _watching(estimator, metric_name, stalled, *when, **options)


def stop_if_no_decrease_hook(
    estimator: Estimator,
    metric_name: str,
    max_steps_without_decrease: int,
    *when: Any,
    **options: Any,
) -> Any:
    """Stops once a metric has gone that many steps without a new minimum."""
    stalled = _stalled(operator.lt, max_steps_without_decrease)
    return _watching(estimator, metric_name, stalled, *when, **options)


def _stalled(beats: Callable[[float, float], bool], patience: int) -> Callable[..., bool]:
    def stalled(values: dict[int, float]) -> bool:
        best = min(values, default=0)
        for step, value in values.items():
            if beats(value, values[best]) or (math.isnan(values[best]) and not math.isnan(value)):
                best = step
            if step - best >= patience:
                return True
        return False

    return stalled


def _watching(
    estimator: Estimator,
    metric_name: str,
    rule: Callable[[dict[int, float]], bool],
    eval_dir: str | None = None,
    min_steps: int = 0,
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> Any:
    def should_stop() -> bool:
        history = events.read_results(events.files_in(eval_dir or estimator.eval_dir()))
        known = sorted({key for result in history.values() for key in result})
        if known and metric_name not in known:
            raise ValueError(f"metric_name must be one of {known}, got {metric_name!r}.")
        recent = {step: result for step, result in history.items() if step >= min_steps}
        return rule(
            {s: result[metric_name] for s, result in recent.items() if metric_name in result}
        )

    return make_early_stopping_hook(estimator, should_stop, run_every_secs, run_every_steps)
