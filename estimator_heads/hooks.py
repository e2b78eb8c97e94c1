"""Short names for the types that hooks deal with, and a hook that runs more ops with each step."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

from estimator_heads.type_aliases import Fetch, Hook

Coordinator: TypeAlias = tf.train.Coordinator
Listener: TypeAlias = tf.compat.v1.train.CheckpointSaverListener
RunContext: TypeAlias = tf.compat.v1.train.SessionRunContext
RunValues: TypeAlias = tf.compat.v1.train.SessionRunValues
Scaffold: TypeAlias = tf.compat.v1.train.Scaffold
Session: TypeAlias = tf.compat.v1.Session


class RunWithEachStep(Hook):  # type: ignore[misc]
    """Adds fetches to every run, and opens and flushes the `tf.summary` writers of the graph."""

    def __init__(self, fetches: Fetch | Sequence[Fetch] | Mapping[str, Fetch] | None) -> None:
        self._fetches = [] if fetches is None else fetches

    def begin(self) -> None:
        ops = tf.compat.v1.get_default_graph().get_operations()
        self._open_writers = [op for op in ops if op.type == "CreateSummaryFileWriter"]
        self._flush_writers = [
            tf.raw_ops.FlushSummaryWriter(writer=op.inputs[0]) for op in self._open_writers
        ]

    def after_create_session(self, session: Session, coord: Coordinator) -> None:
        session.run(self._open_writers)

    def before_run(self, run_context: RunContext) -> tf.compat.v1.train.SessionRunArgs:
        return tf.compat.v1.train.SessionRunArgs(self._fetches)

    def end(self, session: Session) -> None:
        session.run(self._flush_writers)
