"""`train_and_evaluate`: one program for a single process and for every task of a cluster."""

import collections
import os
import time
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from estimator_heads.runner import arguments, events, sessions
from estimator_heads.runner.estimator import Estimator
from estimator_heads.runner.exporters import FinalExporter
from estimator_heads.runner.inputs import InputFn, check_input_fn
from estimator_heads.specs.estimator_spec import Hooks, read_hooks

Outcome = tuple[events.Results | None, list[Any] | None]

_STAGGER_SECS, _LONGEST_STAGGER_SECS = 5, 60
_Train = collections.namedtuple("_Train", "input_fn max_steps hooks saving_listeners")
_Eval = collections.namedtuple(
    "_Eval", "input_fn steps name hooks exporters start_delay_secs throttle_secs"
)


class TrainSpec(_Train):
    """The arguments of `Estimator.train`, for `train_and_evaluate`.

    Example:
        `TrainSpec(input_fn, max_steps=10_000)`
    """

    def __new__(
        cls,
        input_fn: InputFn,
        max_steps: int | None = None,
        hooks: Hooks = None,
        saving_listeners: Iterable[Any] | None = None,
    ) -> "TrainSpec":
        check_input_fn(input_fn)
        arguments.check_number("TrainSpec: max_steps", max_steps, at_least=1)
        listeners = tuple(saving_listeners or ())
        return super().__new__(cls, input_fn, max_steps, read_hooks(hooks), listeners)


class EvalSpec(_Eval):
    """The arguments of `Estimator.evaluate`, when to call it, and what to export afterwards.

    A new checkpoint is evaluated if `throttle_secs` have passed since the last evaluation began.
    A cluster's evaluator first waits `start_delay_secs`.

    Example:
        `EvalSpec(held_out_fn, steps=None, exporters=[BestExporter("best", receiver_fn)])`
    """

    def __new__(
        cls,
        input_fn: InputFn,
        steps: int | None = 100,
        name: str | None = None,
        hooks: Hooks = None,
        exporters: Any = None,
        start_delay_secs: float = 120,
        throttle_secs: float = 600,
    ) -> "EvalSpec":
        check_input_fn(input_fn)
        arguments.check_number("EvalSpec: steps", steps, at_least=1)
        arguments.check_number("EvalSpec: start_delay_secs", start_delay_secs, at_least=0)
        arguments.check_number("EvalSpec: throttle_secs", throttle_secs, at_least=0)
        exporters = (exporters,) if hasattr(exporters, "export") else tuple(exporters or ())
        if not all(hasattr(exporter, "export") for exporter in exporters):
            raise TypeError(f"EvalSpec: exporters must be Exporters, got {exporters}.")
        names = [exporter.name for exporter in exporters]
        if not all(names) or len(set(names)) < len(names):
            raise ValueError(f"EvalSpec: exporters must each have their own name, got {names}.")
        timing = (start_delay_secs, throttle_secs)
        return super().__new__(cls, input_fn, steps, name, read_hooks(hooks), exporters, *timing)


def train_and_evaluate(estimator: Estimator, train_spec: TrainSpec, eval_spec: EvalSpec) -> Outcome:
    """Trains, and evaluates and exports checkpoints. Returns the last results and export paths.

    In a `TF_CONFIG` cluster each task does its part. Trainers return `(None, None)`, the evaluator
    returns once it has seen `max_steps`, and a parameter server serves until it is killed.

    Example:
        `train_and_evaluate(estimator, TrainSpec(input_fn, 10_000), EvalSpec(held_out_fn))`
    """
    if not (hasattr(train_spec, "max_steps") and hasattr(eval_spec, "exporters")):
        raise TypeError(f"Expected a TrainSpec and an EvalSpec, got {train_spec} and {eval_spec}.")
    config = estimator.config
    evaluator = _Evaluator(estimator, eval_spec, train_spec.max_steps)
    if config.task_type == "evaluator":
        return evaluator.follow()
    server = sessions.start_server(config)
    if server is not None and config.task_type == "ps":
        server.join()
    if config.num_ps_replicas:  # Many stale gradients at once can upset a fresh model.
        longest = config.experimental_max_worker_delay_secs
        delay = _STAGGER_SECS * (config.global_id_in_cluster or 0)
        time.sleep(min(delay, _LONGEST_STAGGER_SECS if longest is None else longest))
    listeners = list(train_spec.saving_listeners)
    if not config.cluster_spec or config.task_type == "master":
        listeners.append(evaluator)
    estimator.train(
        input_fn=train_spec.input_fn,
        hooks=train_spec.hooks,
        max_steps=train_spec.max_steps,
        saving_listeners=listeners,
    )
    return evaluator.results, evaluator.exports


class _Evaluator(tf.compat.v1.train.CheckpointSaverListener):  # type: ignore[misc]
    """Evaluates and exports checkpoints: as a trainer's listener, or as a task of its own."""

    def __init__(self, estimator: Estimator, spec: EvalSpec, max_steps: int | None) -> None:
        self._estimator, self._spec, self._max_steps = estimator, spec, max_steps or float("inf")
        self._checkpoint: str | None = None
        self._due: float | None = None
        self._finished = False
        self.results: events.Results | None = None
        self.exports: list[Any] | None = None

    def follow(self) -> Outcome:
        time.sleep(self._spec.start_delay_secs)
        while True:
            self._evaluate_latest()
            if self._finished:
                return self.results, self.exports
            time.sleep(max(1, (self._due or 0) - time.time()))

    def after_save(self, session: Any, global_step_value: int) -> None:
        if self._due is None:  # The save at the start, which holds nothing new.
            self._due = 0
        elif time.time() >= self._due:
            self._evaluate_latest()

    def end(self, session: Any, global_step_value: int) -> None:
        self._evaluate_latest(is_last=True)
        # Training ended short of `max_steps`, at a checkpoint that did not look like the last.
        for index, exporter in enumerate(self._spec.exporters):
            if self.exports and not self._finished and isinstance(exporter, FinalExporter):
                self.exports[index] = self._export(exporter, is_final=True)

    def _evaluate_latest(self, is_last: bool = False) -> None:
        checkpoint, spec = self._estimator.latest_checkpoint(), self._spec
        if checkpoint in (None, self._checkpoint):
            return
        self._checkpoint, self._due = checkpoint, time.time() + spec.throttle_secs
        try:
            self.results = self._estimator.evaluate(
                input_fn=spec.input_fn,
                steps=spec.steps,
                hooks=spec.hooks,
                checkpoint_path=checkpoint,
                name=spec.name,
            )
            self._finished = is_last or self.results["global_step"] >= self._max_steps
            self.exports = [self._export(each, self._finished) for each in spec.exporters]
        except (tf.errors.NotFoundError, ValueError):
            if tf.io.gfile.exists(f"{checkpoint}.index"):
                raise
            tf.get_logger().warning("%s was deleted while in use; keep more of them.", checkpoint)

    def _export(self, exporter: Any, is_final: bool) -> Any:
        return exporter.export(
            estimator=self._estimator,
            export_path=os.path.join(self._estimator.model_dir, "export", exporter.name),
            checkpoint_path=self._checkpoint,
            eval_result=self.results,
            is_the_final_export=is_final,
        )
