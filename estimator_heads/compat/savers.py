"""The private names of TensorFlow's v1 savers and their hooks that the library needs."""

import contextlib
from collections.abc import Mapping, Sequence

import tensorflow as tf
from tensorflow.python.training.saving import saveable_object_util

from estimator_heads.compat.patching import replaced

_train = tf.compat.v1.train


def saved_by_name(saver: tf.compat.v1.train.Saver) -> dict[str, object]:
    """What a saver saves under each name: a variable, the slices of one, or a table."""
    saved = saver._var_list or {}  # One that was imported with its graph has no list.
    if isinstance(saved, dict):
        return dict(saved)
    by_name = saveable_object_util.op_list_to_dict(saved, convert_variable_to_tensor=False)
    # For a mirrored variable, TensorFlow gives only a function that saves it.
    mirrored = {
        each.name.partition(":")[0]: each
        for each in saved
        if isinstance(each, tf.distribute.DistributedValues)
    }
    return {name: mirrored.get(name, entry) for name, entry in by_name.items()}


def shape_and_dtype(
    saver: tf.compat.v1.train.Saver, saved: object
) -> tuple[tf.TensorShape, tf.DType] | None:
    """The shape and type that a checkpoint must hold for a variable or its slices."""
    first = saved[0] if isinstance(saved, list | tuple) else saved
    if not isinstance(first, tf.Variable):
        return None
    slices = getattr(first, "_save_slice_info", None)
    shape = first.shape if slices is None else slices.full_shape
    return tf.TensorShape(None if saver._reshape else shape), first.dtype.base_dtype


def saver_of(saved: Mapping[str, object], graph: tf.Graph) -> tf.compat.v1.train.Saver:
    """A new saver, even in a graph that is finalized."""
    was_finalized = graph.finalized
    graph._unsafe_unfinalize()
    with graph.as_default():
        saver = _train.Saver({key: _saveable(key, saved[key]) for key in saved}, sharded=True)
    if was_finalized:
        graph.finalize()
    return saver


def _saveable(key: str, saved: object) -> object:
    """Given a mirrored variable under a key, a saver would restore one of its copies at most."""
    if not isinstance(saved, tf.distribute.DistributedValues):
        return saved
    (make,) = saveable_object_util.saveable_objects_from_trackable(saved).values()
    return make(name=key)


def with_listeners(
    hook: tf.compat.v1.train.CheckpointSaverHook,
    listeners: Sequence[tf.compat.v1.train.CheckpointSaverListener],
) -> contextlib.AbstractContextManager[None]:
    """Lends listeners to a `CheckpointSaverHook`, which takes them only when it is made."""
    return replaced(hook, "_listeners", [*listeners, *hook._listeners])


def prefix_of(hook: tf.compat.v1.train.CheckpointSaverHook) -> str:
    return str(hook._save_path)


def save_now(hook: tf.compat.v1.train.CheckpointSaverHook, session: tf.compat.v1.Session) -> None:
    """Has a `CheckpointSaverHook` save, whatever its timer says."""
    hook._save(session, session.run(_train.get_global_step(session.graph)))
