"""A hook that runs more ops with each step."""

from collections.abc import Sequence

import tensorflow as tf

from estimator_heads.type_aliases import Fetch

_train = tf.compat.v1.train


class RunWithEachStep(_train.SessionRunHook):  # type: ignore[misc, name-defined]
    """Adds fetches to every run, and opens and flushes the `tf.summary` writers of the graph."""

    def __init__(self, fetches: Sequence[Fetch] | Fetch) -> None:
        self._fetches = fetches

    def begin(self) -> None:
        ops = tf.compat.v1.get_default_graph().get_operations()
        self._open = [op for op in ops if op.type == "CreateSummaryFileWriter"]
        self._flush = [tf.raw_ops.FlushSummaryWriter(writer=op.inputs[0]) for op in self._open]

    def after_create_session(
        self, session: tf.compat.v1.Session, coord: tf.train.Coordinator
    ) -> None:
        session.run(self._open)

    def before_run(self, run_context: _train.SessionRunContext) -> _train.SessionRunArgs:
        return _train.SessionRunArgs(self._fetches)

    def end(self, session: tf.compat.v1.Session) -> None:
        session.run(self._flush)
