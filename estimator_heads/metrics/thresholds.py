"""Accuracy, precision and recall of yes-or-no decisions. Soft labels count fractionally."""

import dataclasses

import tensorflow as tf

from estimator_heads.metrics.base import Metric, Result, Sums, Totals, ratio
from estimator_heads.metrics.batch import Batch
from estimator_heads.metrics.means import label_total


@dataclasses.dataclass(frozen=True)
class Decisions(Metric):
    """The three at each probability threshold. `None` is the logit's sign, under plain keys."""

    thresholds: tuple[float | None, ...]
    name = "accuracy"

    def sums(self, batch: Batch) -> Sums:
        sums = {"positive": batch.shared(label_total), "weight": batch.weight}
        for index, threshold in enumerate(self.thresholds):
            yes = batch.logits > 0 if threshold is None else batch.predictions > threshold
            # Not a matmul, which GPUs and TPUs run at reduced precision.
            weights = batch.weights * tf.cast(yes, tf.float32)
            sums[f"yes{index}"] = tf.reduce_sum(weights)
            sums[f"hit{index}"] = tf.reduce_sum(weights * batch.labels)
        return sums

    def result(self, sums: Totals) -> Result:
        positive, weight = sums["positive"], sums["weight"] * sums.task.columns
        results = {}
        for index, threshold in enumerate(self.thresholds):
            yes, hit = sums[f"yes{index}"], sums[f"hit{index}"]
            suffix = "" if threshold is None else f"/positive_threshold_{threshold:g}"
            mistakes = (yes - hit) + (positive - hit)
            results[f"accuracy{suffix}"] = ratio(weight - mistakes, weight)
            results[f"precision{suffix}"] = ratio(hit, yes)
            results[f"recall{suffix}"] = ratio(hit, positive)
        return results
