"""Counts, with a log link."""

import math
from typing import Any

import tensorflow as tf

from estimator_heads.heads.regression import RegressionHead
from estimator_heads.specs.modes import Reduction


class PoissonRegressionHead(RegressionHead):
    """Predicts rates `exp(logits)`, with the Poisson negative log likelihood.

    Shapes and the other arguments are `RegressionHead`'s. Labels must not be negative.

    Args:
        compute_full_loss: Adds Stirling's approximation of `log(label!)`, which has no gradient.

    Example:
        `PoissonRegressionHead(weight_column="exposure")`
    """

    def __init__(
        self,
        label_dimension: int = 1,
        weight_column: Any = None,
        loss_reduction: str = Reduction.SUM_OVER_BATCH_SIZE,
        compute_full_loss: bool = True,
        name: str | None = None,
        **options: Any,
    ) -> None:
        options.update(inverse_link_fn=tf.exp, name=name)
        super().__init__(label_dimension, weight_column, loss_reduction, **options)
        self._full = compute_full_loss

    def valid_labels(self, labels: tf.Tensor) -> tuple[tf.Tensor, str]:
        return (labels >= 0) & (labels < math.inf), "finite and not negative"

    def unreduced_loss(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.log_poisson_loss(labels, logits, self._full)
