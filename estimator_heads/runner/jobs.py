"""`train_and_evaluate`: one program for a single process and for every task of a cluster."""

import collections
import os
import time
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from estimator_heads import validation
from estimator_heads.hooks import Listener, Session
from estimator_heads.runner import events, sessions
from estimator_heads.runner.estimator import Estimator
from estimator_heads.runner.exporters import Exporter, FinalExporter
from estimator_heads.runner.inputs import InputFn, check_input_fn
from estimator_heads.specs.estimator_spec import Hooks, read_hooks

Outcome = tuple[events.Results | None, list[bytes | None] | None]
"""The last evaluation's results, and what each exporter returned for it."""

_START_DELAY_SECS_PER_TASK = 5
_LONGEST_START_DELAY_SECS = 60

_Train = collections.namedtuple("_Train", "input_fn max_steps hooks saving_listeners")
_Eval = collections.namedtuple(
    "_Eval", "input_fn steps name hooks exporters start_delay_secs throttle_secs"
)


class TrainSpec(_Train):
    """The arguments of `Estimator.train`, for `train_and_evaluate`.

    Args:
        input_fn: Gives the training batches.
        max_steps: The global step at which to stop. `None` trains until the input ends.
        hooks: `SessionRunHook`s for training.
        saving_listeners: `CheckpointSaverListener`s, which are called around each save.

    Example:
        `TrainSpec(input_fn, max_steps=10_000)`
    """

    def __new__(
        cls,
        input_fn: InputFn,
        max_steps: int | None = None,
        hooks: Hooks = None,
        saving_listeners: Iterable[Listener] | None = None,
    ) -> "TrainSpec":
        check_input_fn(input_fn, "TrainSpec")
        validation.optional_number("TrainSpec", "max_steps", max_steps, least=1)
        listeners = tuple(saving_listeners or ())
        return super().__new__(cls, input_fn, max_steps, read_hooks(hooks), listeners)


class EvalSpec(_Eval):
    """The arguments of `Estimator.evaluate`, when to call it, and what to export afterwards.

    Args:
        input_fn: Gives the batches to evaluate.
        steps: How many batches to evaluate. `None` evaluates until the input ends.
        name: Keeps this evaluation's summaries apart from others', in `eval_<name>`.
        hooks: `SessionRunHook`s for evaluation.
        exporters: An `Exporter`, or several with distinct names. They run after each evaluation.
        start_delay_secs: How long a cluster's evaluator waits before it first looks.
        throttle_secs: A new checkpoint is evaluated only if this long has passed since the last
            evaluation began. The last checkpoint always is.

    Example:
        `EvalSpec(held_out_fn, steps=None, exporters=[BestExporter("best", receiver_fn)])`
    """

    def __new__(
        cls,
        input_fn: InputFn,
        steps: int | None = 100,
        name: str | None = None,
        hooks: Hooks = None,
        exporters: Exporter | Iterable[Exporter] | None = None,
        start_delay_secs: float = 120,
        throttle_secs: float = 600,
    ) -> "EvalSpec":
        check_input_fn(input_fn, "EvalSpec")
        validation.optional_number("EvalSpec", "steps", steps, least=1)
        validation.optional_number("EvalSpec", "start_delay_secs", start_delay_secs, least=0)
        validation.optional_number("EvalSpec", "throttle_secs", throttle_secs, least=0)
        exporters, hooks = _read_exporters(exporters), read_hooks(hooks)
        return super().__new__(
            cls, input_fn, steps, name, hooks, exporters, start_delay_secs, throttle_secs
        )


def _read_exporters(given: Any) -> tuple[Exporter, ...]:
    """One exporter, several or none as a tuple. Anything with an `export` method counts as one."""
    exporters = (given,) if hasattr(given, "export") else tuple(given or ())
    if not all(hasattr(exporter, "export") for exporter in exporters):
        raise TypeError(f"EvalSpec: exporters must be Exporters, got {exporters}.")
    names = [exporter.name for exporter in exporters]
    if not all(names) or len(set(names)) < len(names):
        raise ValueError(f"EvalSpec: exporters must each have their own name, got {names}.")
    return exporters


def train_and_evaluate(estimator: Estimator, train_spec: TrainSpec, eval_spec: EvalSpec) -> Outcome:
    """Trains, and evaluates and exports checkpoints as they are saved.

    In a `TF_CONFIG` cluster each task does its part. The evaluator returns once it has seen
    `max_steps`, and a parameter server serves until it is killed.

    Args:
        estimator: The model. Its config says how often checkpoints are saved.
        train_spec: What to train on, and for how long.
        eval_spec: What to evaluate on, how often, and what to export.

    Returns:
        The results of the last evaluation, and a list of what each exporter returned for it. A task
        that evaluated nothing, such as a cluster's worker, returns `(None, None)`.

    Example:
        `train_and_evaluate(estimator, TrainSpec(input_fn, 10_000), EvalSpec(held_out_fn))`
    """
    if not (hasattr(train_spec, "max_steps") and hasattr(eval_spec, "exporters")):
        raise TypeError(f"Expected a TrainSpec and an EvalSpec, got {train_spec} and {eval_spec}.")
    config = estimator.config
    evaluator = _Evaluator(estimator, eval_spec, train_spec.max_steps)
    if config.task_type == "evaluator":
        return evaluator.follow_training()
    server = sessions.start_server(config)
    if server is not None and config.task_type == "ps":
        server.join()
    if config.num_ps_replicas:
        # Workers join one by one, since many stale gradients at once can upset a fresh model.
        longest = config.experimental_max_worker_delay_secs
        delay = _START_DELAY_SECS_PER_TASK * (config.global_id_in_cluster or 0)
        time.sleep(min(delay, _LONGEST_START_DELAY_SECS if longest is None else longest))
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


class _Evaluator(Listener):  # type: ignore[misc]
    """Evaluates and exports checkpoints: as a trainer's listener, or as a task of its own."""

    def __init__(self, estimator: Estimator, spec: EvalSpec, max_steps: int | None) -> None:
        self._estimator, self._spec, self._max_steps = estimator, spec, max_steps or float("inf")
        self._checkpoint: str | None = None
        self._next_evaluation_time: float | None = None
        self._finished = False
        self.results: events.Results | None = None
        self.exports: list[bytes | None] | None = None

    def follow_training(self) -> Outcome:
        """Polls for the checkpoints that other tasks save, until one has reached `max_steps`."""
        time.sleep(self._spec.start_delay_secs)
        while True:
            self._evaluate_latest()
            if self._finished:
                return self.results, self.exports
            time.sleep(max(1, (self._next_evaluation_time or 0) - time.time()))

    def after_save(self, session: Session, global_step_value: int) -> None:
        if self._next_evaluation_time is None:  # The save at the start holds nothing new.
            self._next_evaluation_time = 0
        elif time.time() >= self._next_evaluation_time:
            self._evaluate_latest()

    def end(self, session: Session, global_step_value: int) -> None:
        self._evaluate_latest(is_last=True)
        # If training ended short of `max_steps`, its last checkpoint may have been evaluated before
        # anyone knew that it was the last. It still needs its final export.
        for index, exporter in enumerate(self._spec.exporters):
            if self.exports and not self._finished and isinstance(exporter, FinalExporter):
                self.exports[index] = self._export(exporter, is_final=True)

    def _evaluate_latest(self, is_last: bool = False) -> None:
        checkpoint, spec = self._estimator.latest_checkpoint(), self._spec
        if checkpoint in (None, self._checkpoint):
            return
        self._checkpoint = checkpoint
        self._next_evaluation_time = time.time() + spec.throttle_secs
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

    def _export(self, exporter: Exporter, is_final: bool) -> bytes | None:
        assert self._checkpoint is not None and self.results is not None
        return exporter.export(
            estimator=self._estimator,
            export_path=os.path.join(self._estimator.model_dir, "export", exporter.name),
            checkpoint_path=self._checkpoint,
            eval_result=self.results,
            is_the_final_export=is_final,
        )
