"""Several quantiles of one value."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from estimator_heads import validation
from estimator_heads.export.outputs import ExportOutput, RegressionOutput
from estimator_heads.heads.core import checks
from estimator_heads.heads.core.base import Predictions
from estimator_heads.heads.core.single import SingleHead
from estimator_heads.metrics.base import Metric
from estimator_heads.metrics.batch import Kind, Task
from estimator_heads.metrics.means import LabelMean
from estimator_heads.metrics.regression import Coverage


class QuantileRegressionHead(SingleHead):
    """Predicts quantiles, with the pinball loss averaged over them.

    Logits and `predictions` are `[batch, ..., len(quantiles)]`. Labels are `[batch, ...]` or
    `[batch, ..., 1]`. `coverage/<quantile>` is the share of labels at or below that prediction.

    Args:
        quantiles: Distinct numbers strictly between 0 and 1.
        **options: Those of `SingleHead`.

    Example:
        `QuantileRegressionHead([0.1, 0.5, 0.9])`
    """

    def __init__(self, quantiles: Sequence[float], **options: Any) -> None:
        owner = checks.owner(type(self), options.get("name"))
        self.quantiles = validation.probabilities(owner, "quantiles", quantiles)
        validation.distinct(owner, "quantiles", quantiles)
        validation.count(owner, "the number of quantiles", len(self.quantiles), 1)
        super().__init__(Task(Kind.QUANTILE, len(self.quantiles)), **options)

    def unreduced_loss(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        errors, quantiles = labels - logits, tf.constant(self.quantiles)
        pinball = errors * tf.where(errors > 0, quantiles, quantiles - 1)
        return tf.reduce_mean(pinball, 1, keepdims=True)

    def signatures(self, predictions: Predictions) -> dict[str, ExportOutput]:
        single = len(self.quantiles) == 1
        return {"regression": RegressionOutput(predictions["predictions"])} if single else {}

    def own_metrics(self) -> list[Metric]:
        return [Coverage(self.quantiles), LabelMean()]
