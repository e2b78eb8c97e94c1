"""Publishes an export in one step, so that a server never loads half of one."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

Path = str | bytes | os.PathLike[str]


@contextlib.contextmanager
def publishing(directory: Path, assets_extra: Mapping[str, Any] | None = None) -> Iterator[str]:
    """An empty folder to write in, which becomes `directory` if the block succeeds.

    `assets_extra` maps names under `assets.extra` to the files to copy there.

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
    tf.io.gfile.rename(directory, doomed := _unserved_sibling(directory))
    tf.io.gfile.rmtree(doomed)


def versions(base: Path) -> list[str]:
    """The numbered exports in `base`, oldest first."""
    base = os.fsdecode(base)
    names = tf.io.gfile.listdir(base) if tf.io.gfile.exists(base) else []
    numbers = [name.rstrip("/") for name in names if name.rstrip("/").isdecimal()]
    return [os.path.join(base, number) for number in sorted(numbers, key=int)]


def next_version(base: Path) -> str:
    """A path in `base` named for the time in seconds, or later than its newest export."""
    newest = max((int(os.path.basename(path)) for path in versions(base)), default=0)
    return os.path.join(os.fsdecode(base), str(max(int(time.time()), newest + 1)))


def _unserved_sibling(directory: str) -> str:
    # Not a number, which TensorFlow Serving would take for a version.
    return os.path.join(os.path.dirname(directory), f"temp-{uuid.uuid4().hex}")
