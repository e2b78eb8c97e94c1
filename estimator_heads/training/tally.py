"""The running losses and metrics of a model."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from estimator_heads.heads.core.base import Head
from estimator_heads.metrics.accumulator import Accumulator
from estimator_heads.metrics.layout import Packed
from estimator_heads.metrics.running import RunningMetric

_PENALTY = "regularization_loss"


@dataclasses.dataclass(frozen=True)
class RowMeans:
    """The layout of losses averaged by example: the rows seen, then each loss times its rows."""

    keys: Sequence[str]

    @property
    def size(self) -> int:
        return 1 + len(self.keys)

    def results(self, state: tf.Tensor) -> Mapping[str, tf.Tensor]:
        means = tf.cast(state[1:] / state[0], tf.float32)
        return dict(zip(self.keys, tf.unstack(means), strict=True))


class Tally:
    """Everything that is reported of a head, added up since the last `reset`.

    Attributes:
        metrics: For `head.update_metrics`.
        losses: Replaces the head's means over steps, which a short last batch would skew.
    """

    def __init__(self, head: Head) -> None:
        self.metrics = head.metrics(regularization_losses=[0.0])
        self._penalty_key = next((k for k in self.metrics if k.startswith(_PENALTY)), _PENALTY)
        self._has_penalty = False  # Only running the layers tells.
        parts = [key for key in self.metrics if key.startswith("loss/")]
        self.losses = Accumulator(RowMeans(["loss", *parts, self._penalty_key]))
        self._reported = {k: v for k, v in self.metrics.items() if k not in self.losses.layout.keys}
        self._all_results = tf.function(self.metric_results, autograph=False)

    def add_losses(
        self,
        total: tf.Tensor,
        by_tag: Mapping[str, tf.Tensor],
        rows: tf.Tensor,
        all_rows: tf.Tensor,
    ) -> None:
        """Adds a replica's share of a step's losses; it had `rows` of the step's `all_rows`."""
        penalties = [value for tag, value in by_tag.items() if tag.startswith(_PENALTY)]
        self._has_penalty |= bool(penalties)
        shares = {**by_tag, "loss": total, self._penalty_key: penalties[0] if penalties else 0.0}
        stacked = tf.stack([tf.cast(shares[key], tf.float32) for key in self.losses.layout.keys])
        values = tf.concat([[rows], stacked * all_rows], 0)
        self.losses.add(Packed(tf.range(self.losses.layout.size), values))

    def mean_losses(self, sums: tf.Tensor) -> dict[str, tf.Tensor]:
        """The losses by key, from a `losses.state()` or any sum of its increments."""
        means = self.losses.layout.results(sums)
        return {k: v for k, v in means.items() if self._has_penalty or k != self._penalty_key}

    def metric_results(self) -> dict[str, tf.Tensor]:
        return {key: metric.result() for key, metric in self._reported.items()}

    def results(self) -> dict[str, Any]:
        """Floats, and arrays for such as a confusion matrix."""
        tensors = self.mean_losses(self.losses.state()) | self._all_results()
        return {k: v.numpy() if v.shape.rank else float(v) for k, v in tensors.items()}

    @property
    def keys(self) -> list[str]:
        return [*self.mean_losses(tf.ones(self.losses.layout.size)), *self._reported]

    @property
    def size(self) -> int:
        """How many sums the metrics are computed from."""
        return sum(accumulator.layout.size for accumulator in self._accumulators())

    def reset(self) -> None:
        for accumulator in self._accumulators():
            accumulator.reset()
        for metric in self.metrics.values():
            if not isinstance(metric, RunningMetric):
                metric.reset_state()

    def _accumulators(self) -> list[Accumulator]:
        """In the same order for every worker, since each reset is a collective op."""
        ours = [metric for metric in self.metrics.values() if isinstance(metric, RunningMetric)]
        return [self.losses, *dict.fromkeys(metric.accumulator for metric in ours)]


def scalars(results: Mapping[str, Any]) -> dict[str, Any]:
    """The results that progress bars and summaries can show."""
    return {key: value for key, value in results.items() if not len(getattr(value, "shape", ()))}
