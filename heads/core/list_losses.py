"""Losses of ranked lists. Each takes labels and scores `[rows, list]`, and gives each item's term.

A negative label marks padding, whose term is 0.
"""

import tensorflow as tf

from estimator_heads.heads.core.softmax import RULED_OUT


def softmax(labels: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
    """The cross entropy of the list's softmax, with each item counted as often as its label."""
    log_shares = tf.nn.log_softmax(tf.where(labels >= 0, scores, RULED_OUT))
    return -tf.maximum(labels, 0) * log_shares


def pairwise_logistic(labels: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
    """The logistic loss of an item against each that has a lower label."""
    is_lower = (labels[:, None, :] < labels[:, :, None]) & (labels[:, None, :] >= 0)
    losses = tf.math.softplus(scores[:, None, :] - scores[:, :, None])
    return tf.reduce_sum(losses * tf.cast(is_lower, tf.float32), 2)


def list_mle(labels: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
    """The surprise of drawing an item first, from among those whose labels are no higher.

    Items of equal label all compete with each other, so their order in the list does not matter.
    """
    competes = (labels[:, None, :] <= labels[:, :, None]) & (labels[:, None, :] >= 0)
    margins = tf.where(competes, scores[:, None, :] - scores[:, :, None], RULED_OUT)
    highest = tf.stop_gradient(tf.reduce_max(margins, 2, keepdims=True))
    log_totals = tf.math.log(tf.reduce_sum(tf.exp(margins - highest), 2)) + highest[..., 0]
    return tf.where(labels >= 0, log_totals, 0.0)


BY_NAME = {loss.__name__: loss for loss in (softmax, pairwise_logistic, list_mle)}
