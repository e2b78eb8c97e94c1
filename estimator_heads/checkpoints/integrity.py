"""Tells a whole checkpoint from a damaged one, and both from one that the storage withholds."""

import contextlib
import enum
import math
import os

import tensorflow as tf

from estimator_heads.checkpoints.series import files_of

# TensorFlow's reader reports a file that ends early as an `IndexError`.
_READ_ERRORS = (tf.errors.OpError, IndexError, ValueError)
_CHUNK_BYTES = 2**24


class Depth(enum.IntEnum):
    """How much of a checkpoint to read: the size in bytes of the largest tensor that is read."""

    INDEX = -1
    """No data. Enough before a restore, which checks what it reads."""

    USUAL = 2**30
    """All but huge tables, which may be spread over machines because they fit in none."""

    ALL = 2**63


# For each checkpoint that was found whole: how deeply, and what its files were like then.
_verified: dict[str, tuple[Depth, object]] = {}


def reader(checkpoint: str) -> tf.compat.v1.train.NewCheckpointReader:
    # `tf.train.load_checkpoint` takes any path of `ram://` for a directory.
    return tf.compat.v1.train.NewCheckpointReader(checkpoint)


def damage_of(checkpoint: str, depth: Depth) -> str | None:
    """What is wrong with a checkpoint, or `None` if it is whole.

    Raises:
        tf.errors.OpError: A file cannot be read, which says nothing of its contents.
    """
    with contextlib.suppress(*_READ_ERRORS, OSError):
        _read(checkpoint, depth)
        return None
    # The reader gives one error code for a bad checksum and a denied permission. Files do not.
    with contextlib.suppress(tf.errors.NotFoundError):
        for path in files_of(checkpoint):
            with tf.io.gfile.GFile(path, "rb") as file:
                while file.read(_CHUNK_BYTES):
                    pass
    try:
        _read(checkpoint, depth)
    except (*_READ_ERRORS, FileNotFoundError) as error:
        return str(error)
    return None


def note_as_whole(checkpoint: str, depth: Depth = Depth.USUAL) -> None:
    """Spares a checkpoint another reading for as long as its files stay as they are."""
    _verified[checkpoint] = depth, _stamps(files_of(checkpoint))


def _read(checkpoint: str, depth: Depth) -> None:
    index, paths = reader(checkpoint), files_of(checkpoint)
    verified_depth, stamps = _verified.get(checkpoint, (Depth.INDEX, None))
    if stamps == _stamps(paths) and verified_depth >= depth:
        return
    shapes, dtypes = index.get_variable_to_shape_map(), index.get_variable_to_dtype_map()
    # A string takes at least a byte. The reader cannot give a variant, such as an iterator's state.
    sizes = {
        name: math.prod(shape) * (1 if dtypes[name] == tf.string else dtypes[name].size)
        for name, shape in shapes.items()
        if dtypes[name] != tf.variant
    }
    stored = sum(
        tf.io.gfile.stat(path).length for path in paths if ".data-" in path[len(checkpoint) :]
    )
    if stored < sum(sizes.values()):  # It is cut short, or has only slices of some tensors.
        depth = max(depth, Depth.USUAL)
    for name in (name for name, size in sizes.items() if size <= depth):
        try:
            index.get_tensor(name)  # This compares the checksum.
        except (tf.errors.InvalidArgumentError, ValueError) as error:
            # The slots of a partitioned variable may each be saved as one slice of a whole.
            if "sufficient slices" not in str(error):
                raise
    note_as_whole(checkpoint, depth)


def _stamps(paths: list[str]) -> object:
    """Each file's size and time. TensorFlow rounds a local file's time to seconds."""
    remote = [tf.io.gfile.stat(path) for path in paths if "://" in path]
    local = [os.stat(path) for path in paths if "://" not in path]
    return [(s.length, s.mtime_nsec) for s in remote] + [(s.st_size, s.st_ctime_ns) for s in local]
