"""Finds the newest checkpoint of a directory that is whole."""

import tensorflow as tf

from estimator_heads.checkpoints import integrity
from estimator_heads.checkpoints.integrity import Depth
from estimator_heads.checkpoints.series import Series


def recorded(model_dir: str | Series) -> list[str]:
    """A directory's checkpoints, whole or not, ending with the one to resume from."""
    series = Series(model_dir) if isinstance(model_dir, str) else model_dir
    listed = series.listed()
    if paths := listed + series.unlisted(listed):
        return paths
    # Data alone is what a kill leaves of the very first save. Any other has lost its index.
    orphans = series.unlisted([], "data")
    return [] if orphans in ([series.path(0)], [series.path(1)]) else orphans


def last_whole(model_dir: str | Series, depth: Depth = Depth.USUAL) -> str | None:
    """The newest checkpoint that reads back, or `None` if the directory has none.

    Raises:
        ValueError: All are damaged. Starting from scratch would write over what is left of them.
    """
    paths = recorded(model_dir)
    for path in reversed(paths):
        if (damage := integrity.damage_of(path, depth)) is None:
            return path
        tf.get_logger().warning("Skipping the damaged checkpoint %s: %s", path, damage)
    if paths and recorded(model_dir) != paths:  # Another task has replaced them meanwhile.
        return last_whole(model_dir, depth)
    if paths:
        raise ValueError(f"None of the checkpoints of model_dir can be read: {paths}.")
    return None


def step_of(checkpoint: str | None) -> int:
    """The global step that a checkpoint holds, and 0 for no checkpoint."""
    return 0 if checkpoint is None else int(integrity.reader(checkpoint).get_tensor("global_step"))


def is_a_directory(path: str) -> bool:
    """Whether a path is a directory and no checkpoint. To `ram://`, every prefix is a directory."""
    return tf.io.gfile.isdir(path) and not tf.io.gfile.exists(f"{path}.index")
