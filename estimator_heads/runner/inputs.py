"""Turns what an `input_fn` returns into features and labels."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_heads.runner import arguments

Hook = tf.compat.v1.train.SessionRunHook
InputFn = Callable[..., Any]


class StartIterator(Hook):  # type: ignore[misc, valid-type]
    """Starts the input in each new session, once the tables that it may read are ready."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def begin(self) -> None:
        self._initializer = self._iterator.initializer

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        session.run(self._initializer)


def check_input_fn(input_fn: Any) -> None:
    arguments.check_function("input_fn", input_fn, ["mode", "params", "config", "input_context"])


def read(source: Any) -> tuple[Any, Any, list[Any]]:
    """Features, labels and the hooks that start them, from a dataset or from tensors."""
    if not isinstance(source, tf.data.Dataset):
        return *features_and_labels(source), []
    iterator = tf.compat.v1.data.make_initializable_iterator(source)
    return *features_and_labels(iterator.get_next()), [StartIterator(iterator)]


def features_and_labels(batch: Any) -> tuple[Any, Any]:
    if batch is None or (isinstance(batch, list | tuple) and len(batch) != 2):
        raise ValueError(f"input_fn must give features or (features, labels), got {batch!r}.")
    return (batch[0], batch[1]) if isinstance(batch, list | tuple) else (batch, None)


def numpy_input_fn(
    x: Any,
    y: Any = None,
    batch_size: int = 128,
    num_epochs: int | None = 1,
    shuffle: bool | None = None,
    queue_capacity: int = 1000,
    num_threads: int = 1,
) -> InputFn:
    """An `input_fn` over arrays, or dicts of them, which stay out of the graph.

    Each epoch is shuffled whole. `queue_capacity` rows are read ahead, by `num_threads` threads.

    Example:
        `estimator.train(numpy_input_fn({"x": x}, y, num_epochs=10, shuffle=True))`
    """
    if not isinstance(shuffle, bool):
        raise ValueError(f"numpy_input_fn: shuffle must be True or False, got {shuffle!r}.")
    parts = [
        {key: np.asarray(part[key]) for key in part}
        if isinstance(part, Mapping)
        else np.asarray(part)
        for part in ([x] if y is None else [x, y])
    ]
    structure = parts[0] if y is None else tuple(parts)
    arrays = tf.nest.flatten(structure)
    if len(lengths := {len(array) for array in arrays}) != 1:
        raise ValueError(f"numpy_input_fn: x and y must be equally long, got lengths {lengths}.")
    arrays = [np.char.encode(a).astype(object) if a.dtype.kind == "U" else a for a in arrays]

    def gather(rows: tf.Tensor) -> Any:
        dtypes = [tf.as_dtype(array.dtype) for array in arrays]
        batch = tf.numpy_function(lambda rows: [array[rows] for array in arrays], [rows], dtypes)
        for tensor, array in zip(batch, arrays, strict=True):
            tensor.set_shape([None, *array.shape[1:]])
        return tf.nest.pack_sequence_as(structure, batch)

    def input_fn() -> tf.data.Dataset:
        rows = tf.data.Dataset.range(len(arrays[0]))
        rows = rows.shuffle(len(arrays[0])) if shuffle else rows
        batches = rows.repeat(num_epochs).batch(batch_size).map(gather, num_threads)
        return batches.prefetch(queue_capacity // batch_size + 1)

    return input_fn
