"""Finds the newest checkpoint of a directory that is whole.

A process that is killed while it saves can leave its last checkpoint half written. Training then
goes on from the one before.
"""

import tensorflow as tf

# What opening a missing or truncated file raises. Other errors, such as a denied permission, say
# nothing about the checkpoint, so they are not a reason to skip it.
_DAMAGED_FILE_CODES = (tf.errors.NOT_FOUND, tf.errors.DATA_LOSS, tf.errors.UNKNOWN)


def recorded(model_dir: str) -> list[str]:
    """The checkpoints that the directory's `checkpoint` file lists, oldest first."""
    state = tf.train.get_checkpoint_state(model_dir)
    if state is None:
        return []
    latest = state.model_checkpoint_path
    return [*(path for path in state.all_model_checkpoint_paths if path != latest), latest]


def last_whole(model_dir: str) -> str | None:
    """The newest checkpoint that opens, or `None` if the directory lists none.

    Raises:
        ValueError: All are damaged. Starting from scratch would write over what is left of them.
    """
    paths = recorded(model_dir)
    for path in reversed(paths):
        try:
            tf.train.load_checkpoint(path)
        except tf.errors.OpError as error:
            if error.error_code not in _DAMAGED_FILE_CODES:
                raise
            tf.get_logger().warning("Skipping the damaged checkpoint %s: %s", path, error)
        else:
            return path
    if paths:
        raise ValueError(f"None of the checkpoints of model_dir can be read: {paths}.")
    return None


def step_of(checkpoint: str | None) -> int:
    """The global step that a checkpoint holds, and 0 for no checkpoint."""
    return 0 if checkpoint is None else int(tf.train.load_variable(checkpoint, "global_step"))
