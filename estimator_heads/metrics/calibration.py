"""How far predicted probabilities are from observed frequencies."""

import dataclasses

import tensorflow as tf

from estimator_heads import validation
from estimator_heads.metrics import base
from estimator_heads.metrics.base import Counts, Metric, Result, Sums, Totals
from estimator_heads.metrics.batch import Batch, Kind
from estimator_heads.metrics.classes import correctness
from estimator_heads.metrics.histogram import probability_bins


@dataclasses.dataclass(frozen=True)
class CalibrationError(Metric):
    """The expected calibration error, keyed `calibration_error`.

    Rows fall into `bins` equal ranges of probability: the positive class's, or for a multi-class
    head the likeliest class's. The result is the weighted mean gap between a range's mean
    probability and how often that class was right.

    Args:
        bins: The number of ranges.

    Example:
        `BinaryClassHead(extra_metrics=[CalibrationError(bins=15)])`
    """

    bins: int = 10
    name = "calibration_error"
    higher_is_better = False
    kinds = (Kind.BINARY, Kind.MULTI_CLASS, Kind.MULTI_LABEL, Kind.MULTI_TASK)

    def __post_init__(self) -> None:
        validation.count(type(self).__name__, "bins", self.bins, least=1)

    def sums(self, batch: Batch) -> Sums:
        claimed, observed = batch.predictions, batch.labels
        if batch.task.kind is Kind.MULTI_CLASS:
            claimed, observed = tf.reduce_max(claimed, 1, keepdims=True), batch.shared(correctness)
        return {
            "gaps": Counts(
                probability_bins(claimed, self.bins),
                batch.weights * (claimed - observed),
                (self.bins,),
            ),
            "weight": batch.total(tf.ones_like(claimed)),
        }

    def result(self, sums: Totals) -> Result:
        return base.ratio(tf.reduce_sum(tf.abs(sums["gaps"])), sums["weight"])
