"""Proportions, with a logit link."""

from typing import Any

import tensorflow as tf

from estimator_heads.heads.core import sigmoid
from estimator_heads.heads.regression import RegressionHead
from estimator_heads.specs.modes import Reduction


class LogisticRegressionHead(RegressionHead):
    """Predicts a proportion `sigmoid(logits)`, with sigmoid cross entropy.

    Logits are `[batch, ..., 1]` and labels are from 0 to 1. Arguments are `RegressionHead`'s.

    Example:
        `LogisticRegressionHead(weight_column="impressions")`
    """

    def __init__(
        self,
        weight_column: Any = None,
        loss_reduction: str = Reduction.SUM_OVER_BATCH_SIZE,
        name: str | None = None,
        **options: Any,
    ) -> None:
        options.update(inverse_link_fn=tf.sigmoid, name=name)
        super().__init__(1, weight_column, loss_reduction, **options)

    valid_labels = staticmethod(sigmoid.valid_labels)
    unreduced_loss = staticmethod(sigmoid.cross_entropy)
