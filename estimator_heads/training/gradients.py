"""Applies gradients alike with Keras 2 and Keras 3, on one device or many."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from estimator_heads.compat import keras_compat


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    """Makes the optimizer's variables now, unless it has them or is a legacy one."""
    if keras_compat.is_keras_3(optimizer):
        if not optimizer.built:
            optimizer.build(variables)
    elif not keras_compat.is_keras(optimizer, "OptimizerV2"):
        getattr(optimizer, "inner_optimizer", optimizer).build(variables)


def minimize(
    optimizer: Any, loss: tf.Tensor, variables: Sequence[Any], tape: tf.GradientTape
) -> None:
    """One update from the sum of the replicas' gradients, with loss scaling and clipping."""
    if not variables:
        raise ValueError("HeadModel: the body must have trainable variables to train, got none.")
    if not keras_compat.is_keras_3(optimizer):
        optimizer.minimize(loss, variables, tape=tape)
        return
    with tape:
        loss = optimizer.scale_loss(loss)
    gradients = tape.gradient(loss, variables)
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync == 1:
        optimizer.apply(gradients, variables)
        return

    def apply_as_summed(strategy: tf.distribute.Strategy, summed: Any) -> None:
        with keras_compat.without_gradient_sum(optimizer):
            strategy.extended.call_for_each_replica(optimizer.apply, (summed, variables))

    # Keras 3 would clip each replica's gradient, and test only the first's for overflow.
    sums = iter(context.all_reduce("sum", [part for part in gradients if part is not None]))
    context.merge_call(apply_as_summed, ([None if g is None else next(sums) for g in gradients],))
