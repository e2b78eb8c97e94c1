"""The v1 heads under the names of `tf.contrib.estimator`, whose losses default to a mean.

The arguments of each are those of the head of ours that its docstring names.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from estimator_heads import heads
from estimator_heads.heads.core.aliases import LossFunction, WeightColumn, WordsOrFile
from estimator_heads.models import v1_heads
from estimator_heads.models.v1_heads import Front

_MEAN = v1_heads.Reduction.SUM_OVER_BATCH_SIZE

multi_head = v1_heads.MultiHead


def binary_classification_head(
    weight_column: WeightColumn | None = None,
    thresholds: Sequence[float] | None = None,
    label_vocabulary: WordsOrFile | None = None,
    loss_reduction: str = _MEAN,
    loss_fn: LossFunction | None = None,
    name: str | None = None,
) -> Front:
    """A `BinaryClassHead`."""
    return v1_heads.BinaryHead(
        weight_column, thresholds, label_vocabulary, loss_reduction, loss_fn, name
    )


def multi_class_head(
    n_classes: int,
    weight_column: WeightColumn | None = None,
    label_vocabulary: WordsOrFile | None = None,
    loss_reduction: str = _MEAN,
    loss_fn: LossFunction | None = None,
    name: str | None = None,
) -> Front:
    """A `MultiClassHead`."""
    return v1_heads.MultiClassHead(
        n_classes, weight_column, label_vocabulary, loss_reduction, loss_fn, name
    )


def regression_head(
    weight_column: WeightColumn | None = None,
    label_dimension: int = 1,
    loss_reduction: str = _MEAN,
    loss_fn: LossFunction | None = None,
    inverse_link_fn: Callable[[tf.Tensor], tf.Tensor] | None = None,
    name: str | None = None,
) -> Front:
    """A `RegressionHead`."""
    return v1_heads.regression_head(
        weight_column, label_dimension, loss_reduction, loss_fn, inverse_link_fn, name
    )


def poisson_regression_head(
    weight_column: WeightColumn | None = None,
    label_dimension: int = 1,
    loss_reduction: str = _MEAN,
    compute_full_loss: bool = True,
    name: str | None = None,
) -> Front:
    """A `PoissonRegressionHead`."""
    own = {"label_dimension": label_dimension, "compute_full_loss": compute_full_loss}
    return Front(
        heads.PoissonRegressionHead, loss_reduction, weight_column=weight_column, name=name, **own
    )


def logistic_regression_head(
    weight_column: WeightColumn | None = None, loss_reduction: str = _MEAN, name: str | None = None
) -> Front:
    """A `LogisticRegressionHead`."""
    return Front(
        heads.LogisticRegressionHead, loss_reduction, weight_column=weight_column, name=name
    )


def multi_label_head(
    n_classes: int,
    weight_column: WeightColumn | None = None,
    thresholds: Sequence[float] | None = None,
    label_vocabulary: WordsOrFile | None = None,
    loss_reduction: str = _MEAN,
    loss_fn: LossFunction | None = None,
    classes_for_class_based_metrics: Sequence[int | str] | None = None,
    name: str | None = None,
) -> Front:
    """A `MultiLabelHead`."""
    return Front(
        heads.MultiLabelHead,
        loss_reduction,
        n_classes=n_classes,
        weight_column=weight_column,
        thresholds=thresholds,
        label_vocabulary=label_vocabulary,
        loss_fn=loss_fn,
        classes_for_class_based_metrics=classes_for_class_based_metrics,
        name=name,
    )
