"""Makes `==` and `!=` compare values inside layers, metrics and optimizers, as they do eagerly.

In a v1 graph they ask whether two tensors are the same object, so that `mask == 0` is just `False`.
"""

import inspect
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from estimator_heads.compat import graph_internals, keras_compat
from estimator_heads.keras_graph import record as records

Comparison = Callable[[tf.Tensor, object], tf.Tensor | bool]


def by_value(original: Comparison, compare: Comparison) -> Comparison:
    """A method that is `compare` in Keras's eager code, and `original` everywhere else."""

    def method(tensor: tf.Tensor, other: object) -> tf.Tensor | bool:
        is_a_value = isinstance(
            other, int | float | str | bytes | np.ndarray | np.generic | tf.Tensor
        )
        if is_a_value and _is_in_eager_code():
            frame = inspect.currentframe()
            caller = frame.f_back.f_globals.get("__name__", "") if frame and frame.f_back else ""
            if not _looks_for_the_object(caller, other):
                return compare(tensor, other)
        return original(tensor, other)

    return method


def _is_in_eager_code() -> bool:
    record = records.current()
    if record is None or not record.open_spans or not graph_internals.compares_by_value_eagerly():
        return False
    # A Keras optimizer's update is traced as a function. A `train_op_fn` is v1 code.
    is_traced = graph_internals.orders_its_ops(tf.compat.v1.get_default_graph())
    return is_traced or record.is_inside_a_layer()


def _looks_for_the_object(module: str, other: object) -> bool:
    """Code that was written for v1 graphs says `tensor in tensors`, and means the object."""
    package = module.partition(".")[0]
    is_keras_2 = package == "tf_keras" or (
        package == "keras" and not keras_compat.is_keras_3_loaded()
    )
    return package in ("tensorflow", "estimator_heads") or (is_keras_2 and tf.is_tensor(other))
