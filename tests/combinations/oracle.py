"""What eager Keras makes of a combination on one device. It uses nothing of the library."""

import re
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tests.combinations import parts
from tests.combinations.factors import SHARDS


class Outcome(NamedTuple):
    """`stored` has the weights and the optimizer's state, whose names differ between routes."""

    stored: list
    loss: float


def reduced(reduction, errors, weights):
    if reduction.startswith("weighted"):
        errors = errors * weights
    if reduction == "weighted_mean":
        return tf.reduce_sum(errors) / tf.reduce_sum(weights)
    return tf.reduce_mean(errors) if reduction == "mean" else tf.reduce_sum(errors)


def is_an_idle_momentum_of_a_table(optimizer, slot):
    """Keras 2's SGD writes a momentum of 0 that no step reads. A sparse step leaves it alone."""
    is_idle = getattr(optimizer, "momentum", None) == 0
    return is_idle and re.search(r"\bm/.*table/", slot.name) is not None


def outcome(combination):
    body, shift = parts.Body(combination.body, combination.penalty), tf.Variable([0.25])
    has_a_shift = combination.body == "plain_variable" and "keras" not in combination.route
    has_a_shift |= combination.penalty == "collected"
    given = parts.new_optimizer(combination.optimizer)
    given = getattr(given, "inner_optimizer", given)  # A loss scale changes no result.
    optimizers = given if isinstance(given, dict) else {"": given}

    def loss_at(step, training=True):
        features, labels = parts.rows_of(range(step, step + 1))
        logits = body(tf.nest.map_structure(tf.constant, features), training=training) + (
            shift if has_a_shift else 0
        )
        loss = reduced(combination.reduction, (logits - labels) ** 2, features["weight"])
        return loss + sum(body.losses) + (combination.penalty == "collected") * shift[0] ** 2

    for step in range(parts.STEPS):
        with tf.GradientTape() as tape:
            loss = loss_at(step)
        # Shards sum a table's gradient as a whole table, and so does the hand-written step.
        route, _ = combination.routes[step * len(combination.routes) // parts.STEPS]
        is_dense = route in SHARDS or combination.loss != "head"
        as_given = tf.convert_to_tensor if is_dense else lambda gradient: gradient
        left = [*body.trainable_weights, *[shift] * has_a_shift]
        gradients = dict(zip(map(id, left), tape.gradient(loss, left), strict=True))
        for pattern, optimizer in optimizers.items():
            own = [each for each in left if re.search(pattern, getattr(each, "path", each.name))]
            left = [each for each in left if id(each) not in set(map(id, own))]
            if own:
                optimizer.apply_gradients([(as_given(gradients[id(each)]), each) for each in own])
    slots = [
        each.numpy()
        for one in optimizers.values()
        for each in one.variables
        if len(each.shape) and not is_an_idle_momentum_of_a_table(one, each)
    ]
    if combination.optimizer == "v1":  # It stores the velocity without the learning rate.
        slots = [-each / parts.RATE for each in slots]
    weights = [each.numpy() for each in (*body.weights, *[shift] * has_a_shift)]
    if combination.optimizer == "averaging" and "keras" not in combination.route:
        given.finalize_variable_values([*body.trainable_weights, *[shift] * has_a_shift])
    loss = float(loss_at(0, training=False))
    return Outcome(weights + [each for each in slots if np.abs(each).max() > 1e-6], loss)
