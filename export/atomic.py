"""Publishes an export in one step, so that a server never loads half of one.

TensorFlow Serving watches a directory, and loads each subdirectory whose name is a number. So an
export is written under another name, and renamed once it is complete.
"""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator, Mapping

import tensorflow as tf

from estimator_heads.type_aliases import Path


@contextlib.contextmanager
def publishing(directory: Path, assets_extra: Mapping[str, Path] | None = None) -> Iterator[str]:
    """An empty folder to write in, which becomes `directory` if the block succeeds.

    Args:
        directory: Where the export goes. It must be new or empty.
        assets_extra: Files to copy, as `{path within assets.extra: source}`.

    Example:
        `with publishing(next_version("export")) as staging: tf.saved_model.save(model, staging)`
    """
    directory = os.fsdecode(directory).rstrip("/")
    if tf.io.gfile.exists(directory) and tf.io.gfile.listdir(directory):
        raise FileExistsError(f"An export needs a new or empty directory, got {directory!r}.")
    staging = _unserved_sibling(directory)
    tf.io.gfile.makedirs(staging)
    try:
        yield staging
        for name, source in (assets_extra or {}).items():
            target = os.path.join(staging, "assets.extra", name)
            tf.io.gfile.makedirs(os.path.dirname(target))
            tf.io.gfile.copy(source, target)
        tf.io.gfile.rename(staging, directory, overwrite=True)
    finally:
        if tf.io.gfile.exists(staging):
            tf.io.gfile.rmtree(staging)


def withdraw(directory: str) -> None:
    """Deletes an export, which disappears in one step too."""
    hidden = _unserved_sibling(directory)
    tf.io.gfile.rename(directory, hidden)
    tf.io.gfile.rmtree(hidden)


def versions(base: Path) -> list[str]:
    """The numbered exports in `base`, oldest first."""
    base = os.fsdecode(base)
    names = tf.io.gfile.listdir(base) if tf.io.gfile.exists(base) else []
    names = [name.rstrip("/") for name in names]  # Some file systems end directories with a slash.
    numbers = [name for name in names if name.isdecimal()]
    return [os.path.join(base, number) for number in sorted(numbers, key=int)]


def next_version(base: Path) -> str:
    """A path in `base` named for the time in seconds, or later than its newest export."""
    newest = max((int(os.path.basename(path)) for path in versions(base)), default=0)
    return os.path.join(os.fsdecode(base), str(max(int(time.time()), newest + 1)))


def _unserved_sibling(directory: str) -> str:
    """A new path beside `directory` that a server ignores, since its name is not a number."""
    return os.path.join(os.path.dirname(directory), f"temp-{uuid.uuid4().hex}")
