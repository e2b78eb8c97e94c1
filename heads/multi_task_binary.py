"""Many yes-or-no tasks, in one vectorised head."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from estimator_heads import validation
from estimator_heads.heads.core import arguments, checks, sigmoid
from estimator_heads.heads.core.base import Predictions
from estimator_heads.heads.core.single import SingleHead
from estimator_heads.metrics.base import Metric
from estimator_heads.metrics.batch import Kind, Task
from estimator_heads.metrics.histogram import MOST_COLUMNS
from estimator_heads.metrics.ranking import auc_metrics
from estimator_heads.metrics.tasks import TaskMeans


class MultiTaskBinaryHead(SingleHead):
    """Hundreds of binary tasks. Each task's loss is reduced by itself, and the tasks are added.

    Logits, labels and weights are `[batch, ..., tasks]`; give a missing label weight 0. `auc`,
    `auc_precision_recall` and `accuracy` come for each task, as `auc/<task>`, and as the mean over
    the tasks where they are defined.

    Args:
        task_names: Up to 4,096 distinct names.
        label_smoothing: Moves the labels this share of the way to one half.
        auc_thresholds: As for `BinaryClassHead`.
        **options: Those of `SingleHead`.

    Example:
        `MultiTaskBinaryHead(["toxic", "soluble"], weight_column="measured")`
    """

    def __init__(
        self,
        task_names: Sequence[str],
        *,
        label_smoothing: float = 0.0,
        auc_thresholds: int | None = None,
        **options: Any,
    ) -> None:
        owner = checks.owner(type(self), options.get("name"))
        names = validation.words(owner, "task_names", task_names)
        validation.count(owner, "the number of task_names", len(names), 1, MOST_COLUMNS)
        super().__init__(Task(Kind.MULTI_TASK, len(names), names), **options)
        self._smoothing = arguments.smoothing(owner, label_smoothing)
        self._binning = arguments.binning(owner, auc_thresholds, range(len(names)))

    valid_labels = staticmethod(sigmoid.valid_labels)
    unreduced_loss = staticmethod(sigmoid.cross_entropy)
    activation = staticmethod(tf.sigmoid)

    def training_labels(self, labels: tf.Tensor) -> tf.Tensor:
        return sigmoid.smoothed(labels, self._smoothing)

    def numeric_predictions(self, logits: tf.Tensor) -> Predictions:
        class_ids = tf.cast(logits > 0, tf.int64)
        return {"logits": logits, "probabilities": tf.sigmoid(logits), "class_ids": class_ids}

    def own_metrics(self) -> list[Metric]:
        return [*auc_metrics(self._binning), TaskMeans()]
