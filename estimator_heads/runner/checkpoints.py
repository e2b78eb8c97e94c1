"""Saves new checkpoints without endangering the last whole one."""

import os
import tempfile
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from estimator_heads.checkpoints.finding import recorded
from estimator_heads.runner import events
from estimator_heads.runner.run_config import RunConfig
from estimator_heads.runner.strategies import Vote

_train = tf.compat.v1.train


class RefuseDiverged(_train.CheckpointSaverListener):  # type: ignore[misc, name-defined]
    """Stops a save of weights that went NaN, which happens one step before the loss does."""

    def begin(self) -> None:
        weights = [v for v in tf.compat.v1.trainable_variables() if v.dtype.is_floating]
        self._counts = {}
        for variable in weights:
            with tf.device(variable.device):
                self._counts[variable.name] = tf.math.count_nonzero(~tf.math.is_finite(variable))
        self._at_start: dict[str, int] | None = None  # A model may hold infinities as a mask.

    def before_save(self, session: Any, global_step_value: int) -> None:
        counts = session.run(self._counts)
        self._at_start = self._at_start or counts
        if diverged := [name for name in counts if counts[name] > self._at_start[name]]:
            tf.get_logger().error("Step %d is not saved: %s diverged.", global_step_value, diverged)
            raise _train.NanLossDuringTrainingError


class SaveCheckpoints(_train.SessionRunHook):  # type: ignore[misc, name-defined]
    """Saves at the start, at the config's interval and at the end.

    TensorFlow's `CheckpointSaverHook` begins by writing over the checkpoint that was just restored,
    so a kill at that moment destroys it, and its timer lets synchronous workers fall out of step.
    """

    def __init__(self, config: RunConfig, scaffold: Any, listeners: Sequence[Any]) -> None:
        self._config, self._scaffold, self._listeners = config, scaffold, listeners
        self._timer = _train.SecondOrStepTimer(
            config.save_checkpoints_secs, config.save_checkpoints_steps
        )
        self._anyone = Vote()
        self._step = _train.get_global_step()
        self._unsaved = False

    def begin(self) -> None:
        for listener in self._listeners:
            listener.begin()

    def after_create_session(self, session: Any, coord: Any) -> None:
        config = self._config
        if config.is_chief and config.checkpoint_save_graph_def:
            graph_def = session.graph.as_graph_def(add_shapes=True)
            tf.io.write_graph(graph_def, config.model_dir, "graph.pbtxt")
        is_new = not recorded(config.model_dir)
        # Synchronous workers all look before the chief's first save changes the answer.
        self._save(session, write=self._anyone(session, is_new))

    def after_run(self, run_context: Any, run_values: Any) -> None:
        session, self._unsaved = run_context.session, True
        if self._config.save_checkpoints_secs:
            due = self._anyone(session, self._timer.should_trigger_for_step(-1))
        else:
            due = self._timer.should_trigger_for_step(session.run(self._step))
        if due and self._save(session):
            run_context.request_stop()

    def end(self, session: Any) -> None:
        if self._unsaved:
            self._save(session)
        for listener in self._listeners:
            listener.end(session, session.run(self._step))

    def _save(self, session: Any, write: bool = True) -> bool:
        """Returns whether a listener asks to stop."""
        step = session.run(self._step)
        self._timer.update_last_triggered_step(step)
        for listener in self._listeners:
            listener.before_save(session, step)
        if write:
            self._write(session, step)
        self._unsaved = False
        answers = [listener.after_save(session, step) for listener in self._listeners]
        return any(answers)

    def _write(self, session: Any, step: int) -> None:
        config, save = self._config, self._scaffold.saver.save
        if not config.is_chief:  # Reading batch norm's statistics takes every synchronous worker.
            with tempfile.TemporaryDirectory() as scratch:
                save(session, f"{scratch}/model", write_meta_graph=False, write_state=False)
            return
        prefix = os.path.join(config.model_dir, "model.ckpt")
        tf.get_logger().info("Saving step %d to %s.", step, prefix)
        save(session, prefix, step, write_meta_graph=config.checkpoint_save_graph_def)
        log = tf.compat.v1.SessionLog(status="CHECKPOINT", checkpoint_path=prefix)
        events.writer_for(config.model_dir).add_session_log(log, step)
