"""Turns the sum of the replicas' gradients into their mean, where the loss proves to be a mean.

A Keras optimizer gets gradients and never sees the loss, so the factor is set afterwards.
"""

import tensorflow as tf

from estimator_heads.compat import graph_internals
from estimator_heads.type_aliases import GradientPairs

# The key is a tuple because a graph exports only those collections that have string keys.
_FACTORS = ("estimator_heads", "gradient factors")


def scalable(pairs: GradientPairs) -> GradientPairs:
    """A replica's gradients, times a factor that is 1 until `average_gradients` is called."""
    if tf.distribute.get_strategy().num_replicas_in_sync == 1:
        return pairs
    tf.compat.v1.add_to_collection(_FACTORS, factor := tf.identity(1.0))
    return [(tf.scalar_mul(tf.cast(factor, g.dtype), g), variable) for g, variable in pairs]


def average_gradients(replicas: int) -> bool:
    """Divides every `scalable` gradient by the replica count. Returns whether there was any."""
    factors = tf.compat.v1.get_collection(_FACTORS)
    for factor in factors:
        graph_internals.rewire(factor.op, 0, tf.constant(1 / replicas))
    return bool(factors)


def adds_a_mean(loss: tf.Tensor) -> bool:
    """A product is not looked into, since its factor may be the program's own scaling."""
    if loss.op.type in ("Add", "AddV2", "AddN", "Sub", "Neg", "Identity", "Cast"):
        return any(map(adds_a_mean, loss.op.inputs))
    return bool(loss.op.type == "Mean")
