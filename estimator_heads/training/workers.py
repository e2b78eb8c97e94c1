"""Who writes files when a job has several workers."""

import contextlib
import tempfile
from collections.abc import Iterator

import tensorflow as tf


def are_several(strategy: tf.distribute.Strategy) -> bool:
    replicas = strategy.num_replicas_in_sync
    return bool(replicas > 1 and replicas > len(strategy.extended.worker_devices))


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    return bool(strategy.extended.should_checkpoint)


@contextlib.contextmanager
def scratch_path() -> Iterator[str]:
    """Where the other workers write: reading a variable to save it may need all of them."""
    with tempfile.TemporaryDirectory() as directory:
        yield f"{directory}/discarded"
