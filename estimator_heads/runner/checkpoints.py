"""Saves new checkpoints without endangering the last whole one."""

import os
import tempfile
from collections.abc import Sequence

import tensorflow as tf

from estimator_heads.checkpoints.finding import recorded
from estimator_heads.hooks import (
    Coordinator,
    Listener,
    RunContext,
    RunValues,
    Scaffold,
    Session,
)
from estimator_heads.runner import events
from estimator_heads.runner.run_config import RunConfig
from estimator_heads.runner.strategies import Vote
from estimator_heads.type_aliases import Hook

_train = tf.compat.v1.train


class RefuseDiverged(Listener):  # type: ignore[misc]
    """Raises before a save of weights that have become NaN or infinite.

    Checking the loss is not enough, since it turns NaN only one step after the weights do. A model
    may hold infinities on purpose, as a mask, so only those beyond the first save's count.
    """

    def begin(self) -> None:
        weights = [v for v in tf.compat.v1.trainable_variables() if v.dtype.is_floating]
        self._non_finite_counts = {}
        for variable in weights:
            with tf.device(variable.device):
                count = tf.math.count_nonzero(~tf.math.is_finite(variable))
            self._non_finite_counts[variable.name] = count
        self._first_counts: dict[str, int] | None = None

    def before_save(self, session: Session, global_step_value: int) -> None:
        counts = session.run(self._non_finite_counts)
        self._first_counts = self._first_counts or counts
        if diverged := [name for name in counts if counts[name] > self._first_counts[name]]:
            tf.get_logger().error("Step %d is not saved: %s diverged.", global_step_value, diverged)
            raise _train.NanLossDuringTrainingError


class SaveCheckpoints(Hook):  # type: ignore[misc]
    """Saves at the start, at the config's interval and at the end.

    TensorFlow's `CheckpointSaverHook` begins by writing over the checkpoint that was just restored,
    so a kill at that moment destroys it, and its timer lets synchronous workers fall out of step.
    """

    def __init__(
        self, config: RunConfig, scaffold: Scaffold, listeners: Sequence[Listener]
    ) -> None:
        self._config, self._scaffold, self._listeners = config, scaffold, listeners
        self._timer = _train.SecondOrStepTimer(
            config.save_checkpoints_secs, config.save_checkpoints_steps
        )
        self._any_worker = Vote()
        self._step = _train.get_global_step()
        self._has_unsaved_steps = False

    def begin(self) -> None:
        for listener in self._listeners:
            listener.begin()

    def after_create_session(self, session: Session, coord: Coordinator) -> None:
        config = self._config
        if config.is_chief and config.checkpoint_save_graph_def:
            graph_def = session.graph.as_graph_def(add_shapes=True)
            tf.io.write_graph(graph_def, config.model_dir, "graph.pbtxt")
        is_new = not recorded(config.model_dir)
        # The vote makes every synchronous worker look at the directory before the chief writes to
        # it. Otherwise a slow worker would find a checkpoint, and skip a save that needs them all.
        self._save(session, write=self._any_worker(session, is_new))

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        session = run_context.session
        self._has_unsaved_steps = True
        if self._config.save_checkpoints_secs:
            # Workers' clocks differ, so they vote. A timer of seconds ignores the step it is given.
            due = self._any_worker(session, self._timer.should_trigger_for_step(-1))
        else:
            due = self._timer.should_trigger_for_step(session.run(self._step))
        if due and self._save(session):
            run_context.request_stop()

    def end(self, session: Session) -> None:
        if self._has_unsaved_steps:
            self._save(session)
        for listener in self._listeners:
            listener.end(session, session.run(self._step))

    def _save(self, session: Session, write: bool = True) -> bool:
        """Runs the listeners around a save, and returns whether one of them asks to stop."""
        step = session.run(self._step)
        self._timer.update_last_triggered_step(step)
        for listener in self._listeners:
            listener.before_save(session, step)
        if write:
            self._write(session, step)
        self._has_unsaved_steps = False
        answers = [listener.after_save(session, step) for listener in self._listeners]
        return any(answers)

    def _write(self, session: Session, step: int) -> None:
        config, save = self._config, self._scaffold.saver.save
        if not config.is_chief:
            # Reading batch norm's statistics is an all-reduce, so every synchronous worker must
            # save. Only the chief's files are kept.
            with tempfile.TemporaryDirectory() as scratch:
                save(session, f"{scratch}/model", write_meta_graph=False, write_state=False)
            return
        prefix = os.path.join(config.model_dir, "model.ckpt")
        tf.get_logger().info("Saving step %d to %s.", step, prefix)
        save(session, prefix, step, write_meta_graph=config.checkpoint_save_graph_def)
        log = tf.compat.v1.SessionLog(status="CHECKPOINT", checkpoint_path=prefix)
        events.writer_for(config.model_dir).add_session_log(log, step)
