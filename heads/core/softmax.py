"""The cross entropy of softmax. TensorFlow's fused op always computes the gradient too."""

from collections.abc import Callable

import tensorflow as tf

from estimator_heads import compat
from estimator_heads.picking import is_at, pick


def cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """`[rows, 1]`, from logits `[rows, classes]` and int64 ids `[rows, 1]` or rows of shares."""
    if not labels.dtype.is_integer:
        # A class ruled out by a logit of -inf costs nothing while its label is 0.
        terms = tf.math.multiply_no_nan(tf.nn.log_softmax(logits), labels)
        return -tf.reduce_sum(terms, 1, keepdims=True)
    if compat.in_xla():
        return _storing_nothing(labels, logits)
    return -pick(tf.nn.log_softmax(logits), labels)


def _storing_nothing(ids: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Only two numbers for each row pass to the gradient, which reads the logits again."""

    def with_gradient(logits: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        highest = tf.reduce_max(logits, 1, keepdims=True)
        log_total = tf.math.log(tf.reduce_sum(tf.exp(logits - highest), 1, keepdims=True))

        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            probabilities = tf.exp(logits - highest - log_total)
            return upstream * (probabilities - tf.cast(is_at(ids, logits), tf.float32))

        return log_total + (highest - pick(logits, ids)), gradient

    return tf.custom_gradient(with_gradient)(logits)
