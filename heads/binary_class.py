"""Two classes, from one logit."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from estimator_heads import validation
from estimator_heads.export.outputs import ExportOutput, RegressionOutput
from estimator_heads.heads.core import arguments, sigmoid
from estimator_heads.heads.core.base import Predictions
from estimator_heads.heads.core.classifier import Classifier
from estimator_heads.metrics import means
from estimator_heads.metrics.base import Metric
from estimator_heads.metrics.batch import Kind
from estimator_heads.metrics.ranking import auc_metrics
from estimator_heads.metrics.thresholds import Decisions
from estimator_heads.specs.modes import Reduction


class BinaryClassHead(Classifier):
    """Classifies into two classes, with sigmoid cross entropy.

    Logits are `[batch, ..., 1]`. Labels are `[batch, ...]` or `[batch, ..., 1]`: numbers from 0 to
    1, or words of the vocabulary.

    Args:
        thresholds: Probabilities above which to also report accuracy, precision and recall.
        label_vocabulary: The negative and the positive class's name.
        auc_thresholds: Bins AUC at this many even probabilities; 200 gives `tf.estimator`'s figure.
        **options: `label_smoothing` (towards one half), `class_weights` (negative, positive), and
            those of `SingleHead`, which also describes the other arguments.

    Example:
        `BinaryClassHead(weight_column="weight", label_vocabulary=["ham", "spam"])`
    """

    def __init__(
        self,
        weight_column: Any = None,
        thresholds: Sequence[float] | None = None,
        label_vocabulary: Any = None,
        loss_reduction: str = Reduction.SUM_OVER_BATCH_SIZE,
        loss_fn: Any = None,
        name: str | None = None,
        *,
        auc_thresholds: int | None = None,
        **options: Any,
    ) -> None:
        options.update(weight_column=weight_column, loss_reduction=loss_reduction, loss_fn=loss_fn)
        super().__init__(Kind.BINARY, 2, label_vocabulary, name, **options)
        self._thresholds = validation.probabilities(self._owner, "thresholds", thresholds)
        self._binning = arguments.binning(self._owner, auc_thresholds)

    valid_labels = staticmethod(sigmoid.valid_labels)
    unreduced_loss = staticmethod(sigmoid.cross_entropy)
    activation = staticmethod(tf.sigmoid)

    def training_labels(self, labels: tf.Tensor) -> tf.Tensor:
        return sigmoid.smoothed(labels, self._smoothing)

    def class_weights(self, labels: tf.Tensor) -> tf.Tensor | None:
        if not self._class_weights:
            return None
        negative, positive = self._class_weights
        return negative * (1 - labels) + positive * labels

    def numeric_predictions(self, logits: tf.Tensor) -> Predictions:
        logistic = tf.sigmoid(logits)
        return {
            "logits": logits,
            "logistic": logistic,
            "probabilities": tf.concat([tf.sigmoid(-logits), logistic], -1),
            **self.class_predictions(tf.concat([tf.zeros_like(logits), logits], -1)),
        }

    def signatures(self, predictions: Predictions) -> dict[str, ExportOutput]:
        regression = RegressionOutput(predictions["logistic"])
        return super().signatures(predictions) | {"regression": regression}

    def own_metrics(self) -> list[Metric]:
        rates = [means.PredictionMean(), means.LabelMean(), means.AccuracyBaseline()]
        return [Decisions((None, *self._thresholds)), *rates, *auc_metrics(self._binning)]
