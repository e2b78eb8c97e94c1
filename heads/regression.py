"""Real values, with squared error."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from estimator_heads import validation
from estimator_heads.export.outputs import ExportOutput, RegressionOutput
from estimator_heads.heads.core import checks
from estimator_heads.heads.core.base import Predictions
from estimator_heads.heads.core.single import SingleHead
from estimator_heads.metrics.base import Metric
from estimator_heads.metrics.batch import Kind, Task
from estimator_heads.metrics.means import LabelMean, PredictionMean
from estimator_heads.specs.modes import Reduction


class RegressionHead(SingleHead):
    """Predicts `label_dimension` real values, with squared error.

    Logits and labels are `[batch, ..., label_dimension]`; labels may leave out a last axis of 1.
    Weights come one a row, or one a value.

    Args:
        inverse_link_fn: Turns logits into predictions. The loss still sees the logits, so pair it
            with a `loss_fn`.
        **options: Those of `SingleHead`, which also describes the other arguments.

    Example:
        `RegressionHead(loss_fn=tf.keras.losses.Huber(), extra_metrics=[eh.metrics.R2()])`
    """

    def __init__(
        self,
        label_dimension: int = 1,
        weight_column: Any = None,
        loss_reduction: str = Reduction.SUM_OVER_BATCH_SIZE,
        loss_fn: Any = None,
        inverse_link_fn: Callable[[tf.Tensor], tf.Tensor] | None = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        owner = checks.owner(type(self), name)
        task = Task(Kind.REGRESSION, validation.count(owner, "label_dimension", label_dimension, 1))
        if inverse_link_fn is not None and not callable(inverse_link_fn):
            raise ValueError(
                f"{owner}: inverse_link_fn must be a function, got {inverse_link_fn!r}."
            )
        super().__init__(task, weight_column, loss_reduction, loss_fn, name, **options)
        self._inverse_link = inverse_link_fn

    def unreduced_loss(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return tf.math.squared_difference(labels, logits)

    def activation(self, logits: tf.Tensor) -> tf.Tensor:
        return logits if self._inverse_link is None else self._inverse_link(logits)

    def numeric_predictions(self, logits: tf.Tensor) -> Predictions:
        linked = {} if self._inverse_link is None else {"logits": logits}
        return {"predictions": self.activation(logits), **linked}

    def signatures(self, predictions: Predictions) -> dict[str, ExportOutput]:
        return {"regression": RegressionOutput(predictions["predictions"])}

    def own_metrics(self) -> list[Metric]:
        return [PredictionMean(), LabelMean()]

    @property
    def _runs_user_code(self) -> bool:
        return super()._runs_user_code or self._inverse_link not in (None, tf.exp, tf.sigmoid)
