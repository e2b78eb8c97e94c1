"""Runs a head's graph code as one call when eager, instead of op by op."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import tensorflow as tf

from estimator_heads.heads.core.batches import Inputs

_T = TypeVar("_T")


class Traces:
    """Traces functions once for each dtype, rank and width, and so for all batch sizes.

    `tf.function(reduce_retracing=True)` would also forget widths, which tell ids from one-hot rows.
    """

    def __init__(self) -> None:
        self._functions: dict[Any, Callable[..., Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Traces, ()  # An Estimator deep-copies its `params`, heads included.

    def call(
        self, function: Callable[..., _T], inputs: Inputs, features: Mapping[str, tf.Tensor]
    ) -> _T:
        """`function(inputs, features)`, through a trace if that is possible."""
        # Replicas cannot add up their losses from within functions of their own.
        untraced = tf.config.functions_run_eagerly() or tf.distribute.has_strategy()
        if untraced or not tf.executing_eagerly():
            return function(inputs, features)
        given = {name: value for name, value in inputs._asdict().items() if value is not None}
        tensors, rank = [*given.values(), *features.values()], inputs.logits.shape.rank
        specs = tuple((tensor.dtype, _any_batch(tensor.shape, rank)) for tensor in tensors)
        key = (function.__name__, tuple(given), specs)
        if key not in self._functions:
            fields, names = tuple(given), tuple(features)

            def from_tensors(*tensors: tf.Tensor) -> _T:
                return function(
                    Inputs(**dict(zip(fields, tensors[: len(fields)], strict=True))),
                    dict(zip(names, tensors[len(fields) :], strict=True)),
                )

            self._functions[key] = tf.function(from_tensors, autograph=False).get_concrete_function(
                *(tf.TensorSpec(shape, dtype) for dtype, shape in specs)
            )
        return self._functions[key](*tensors)  # type: ignore[no-any-return]


def _any_batch(shape: tf.TensorShape, logits_rank: int) -> tuple[int | None, ...]:
    """The shape, with `None` for each of the axes that the logits have before their last."""
    return tuple(
        None if axis < logits_rank - 1 else size for axis, size in enumerate(shape.as_list())
    )
