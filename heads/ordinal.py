"""Classes that have an order, such as ratings."""

from typing import Any

import tensorflow as tf

from estimator_heads.heads.core.base import Predictions
from estimator_heads.heads.multi_class import MultiClassHead
from estimator_heads.metrics.base import Metric
from estimator_heads.metrics.classes import RankError


class OrdinalHead(MultiClassHead):
    """Classifies into `n_classes` ordered classes.

    Logits are `[batch, ..., n_classes - 1]`: logit `k` is the log odds that a row which reaches
    class `k` goes beyond it. Any logits therefore give a valid distribution, and the loss is its
    cross entropy. Labels, predictions and options are `MultiClassHead`'s; `mae` is the mean
    distance between the predicted and the true class.

    Example:
        `OrdinalHead(3, label_vocabulary=["poor", "fair", "good"])`
    """

    def __init__(self, n_classes: int, **options: Any) -> None:
        super().__init__(n_classes, **options)

    @property
    def logits_dimension(self) -> int:
        return self.task.classes - 1

    def activation(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.exp(_log_probabilities(logits))

    def unreduced_loss(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return super().unreduced_loss(labels, _log_probabilities(logits))

    def numeric_predictions(self, logits: tf.Tensor) -> Predictions:
        predictions = super().numeric_predictions(_log_probabilities(logits))
        return predictions | ({"logits": logits} if "logits" in predictions else {})

    def own_metrics(self) -> list[Metric]:
        return [*super().own_metrics(), RankError()]


def _log_probabilities(logits: tf.Tensor) -> tf.Tensor:
    certain = tf.zeros_like(logits[..., :1])
    reaches = tf.concat([certain, tf.cumsum(tf.math.log_sigmoid(logits), -1)], -1)
    stops = tf.concat([tf.math.log_sigmoid(-logits), certain], -1)
    return reaches + stops
