"""Runs a head's graph code as one call when eager, instead of op by op."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


class Traces:
    """Traces functions once for each dtype, rank and width, and so for all batch sizes.

    `tf.function(reduce_retracing=True)` would also forget widths, which tell ids from one-hot rows.
    """

    def __init__(self) -> None:
        self._functions: dict[Any, Callable[..., Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Traces, ()  # An Estimator deep-copies its `params`, heads included.

    def call(self, function: Callable[[Any], Any], inputs: Any) -> Any:
        """`function(inputs)`, for a named tuple of tensors or `None`s that starts with logits."""
        # Replicas cannot add up their losses from within functions of their own.
        untraced = tf.config.functions_run_eagerly() or tf.distribute.has_strategy()
        if untraced or not tf.executing_eagerly():
            return function(inputs)
        given = {name: value for name, value in inputs._asdict().items() if value is not None}
        rank = inputs[0].shape.rank
        specs = tuple((value.dtype, _any_batch(value.shape, rank)) for value in given.values())
        key = (function.__name__, tuple(given), specs)
        if key not in self._functions:
            kind, names = type(inputs), tuple(given)
            self._functions[key] = tf.function(
                lambda *tensors: function(kind(**dict(zip(names, tensors, strict=True)))),
                autograph=False,
            ).get_concrete_function(*(tf.TensorSpec(shape, dtype) for dtype, shape in specs))
        return self._functions[key](*given.values())


def _any_batch(shape: tf.TensorShape, logits_rank: int) -> tuple[int | None, ...]:
    return tuple(None if axis < logits_rank - 1 else size for axis, size in enumerate(shape))
