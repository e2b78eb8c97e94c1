"""Amounts that are skewed, and often exactly zero."""

import math
from typing import Any

import tensorflow as tf

from estimator_heads import validation
from estimator_heads.heads.regression import RegressionHead


class TweedieRegressionHead(RegressionHead):
    """Predicts means `exp(logits)`. `average_loss` is scikit-learn's `mean_tweedie_deviance`.

    Shapes and the other arguments are `RegressionHead`'s.

    Args:
        power: 1 is Poisson and 2 is gamma. Between them labels may be 0; from 2 on they may not.

    Example:
        `TweedieRegressionHead(1.5, weight_column="exposure")`
    """

    def __init__(self, power: float, **options: Any) -> None:
        super().__init__(inverse_link_fn=tf.exp, **options)
        self._power = validation.number(
            self._owner, "power", power, "at least 1", lambda p: 1 <= p < math.inf
        )

    def valid_labels(self, labels: tf.Tensor) -> tuple[tf.Tensor, str]:
        if self._power < 2:
            return (labels >= 0) & (labels < math.inf), "finite and not negative"
        return (labels > 0) & (labels < math.inf), "finite and positive"

    def unreduced_loss(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        a, b = 1 - self._power, 2 - self._power
        positive = labels > 0
        gap = tf.math.log(tf.where(positive, labels, 1.0)) - logits

        def growth(rate: float) -> tf.Tensor:
            """`(exp(rate * gap) - 1) / rate`, which stays exact as the power nears 1 or 2."""
            return tf.math.expm1(rate * gap) / rate if rate else gap

        at_zero = 1 / b if b > 0 else 0.0
        scaled = tf.where(positive, tf.exp(gap) * growth(a) - growth(b), at_zero)
        return 2 * tf.exp(b * logits) * scaled
