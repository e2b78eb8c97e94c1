"""Makes `==` and `!=` compare values inside layers, metrics and optimizers, as they do eagerly.

In a v1 graph they ask whether two tensors are the same object, so that `mask == 0` is just `False`.
Code that was written for such graphs relies on that, as in `x not in tensors`. So the result is a
tensor of the values' comparison, which gives the objects' when Python asks it for one truth.
"""

import contextlib

import numpy as np
import tensorflow as tf

from estimator_heads.compat import graph_internals
from estimator_heads.compat.patching import Function
from estimator_heads.keras_graph import record as records

_AS_OBJECTS = "estimator_heads_as_objects"


def by_value(
    compare: Function, original: Function, tensor: tf.Tensor, other: object
) -> tf.Tensor | bool:
    """Wraps `__eq__` or `__ne__`, of a graph's tensors or variables."""
    answer = original(tensor, other)
    is_a_value = isinstance(other, int | float | str | bytes | np.ndarray | np.generic | tf.Tensor)
    if is_a_value and isinstance(answer, bool) and _is_in_eager_code():
        # Tensors of other types, shapes or graphs can only be compared as objects.
        with contextlib.suppress(TypeError, ValueError):
            compared = compare(tensor, other)
            setattr(compared, _AS_OBJECTS, answer)
            return compared
    return answer


def as_objects(original: Function, tensor: tf.Tensor) -> bool:
    """Wraps `__bool__` of a graph's tensors, which otherwise raises."""
    return bool(vars(tensor)[_AS_OBJECTS] if _AS_OBJECTS in vars(tensor) else original(tensor))


def _is_in_eager_code() -> bool:
    record = records.ours()
    if record is None or not record.timeline.open_spans:
        return False
    # A Keras optimizer's update is traced as a function. A `train_op_fn` is v1 code.
    is_traced = graph_internals.orders_its_ops(tf.compat.v1.get_default_graph())
    is_keras = is_traced or record.timeline.is_inside_a_layer()
    return is_keras and graph_internals.compares_by_value_eagerly()
