"""Finds the newest checkpoint of a directory that is whole."""

import tensorflow as tf

_DAMAGE = (tf.errors.NOT_FOUND, tf.errors.DATA_LOSS, tf.errors.UNKNOWN)


def recorded(model_dir: str) -> list[str]:
    """The checkpoints that the directory's `checkpoint` file lists, oldest first."""
    state = tf.train.get_checkpoint_state(model_dir)
    if state is None:
        return []
    latest = state.model_checkpoint_path
    return [*(path for path in state.all_model_checkpoint_paths if path != latest), latest]


def last_whole(model_dir: str) -> str | None:
    """The newest checkpoint that opens. Raises rather than have a run start over its own files."""
    paths = recorded(model_dir)
    for path in reversed(paths):
        try:
            tf.train.load_checkpoint(path)
        except tf.errors.OpError as error:
            if error.error_code not in _DAMAGE:
                raise
            tf.get_logger().warning("Skipping the damaged checkpoint %s: %s", path, error)
        else:
            return path
    if paths:
        raise ValueError(f"None of the checkpoints of model_dir can be read: {paths}.")
    return None


def step_of(checkpoint: str | None) -> int:
    return 0 if checkpoint is None else int(tf.train.load_variable(checkpoint, "global_step"))
