"""The running losses and metrics of a model."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from estimator_heads.heads.core.aliases import Metrics
from estimator_heads.heads.core.base import Head, Losses
from estimator_heads.metrics import namesakes
from estimator_heads.metrics.accumulator import Accumulator
from estimator_heads.metrics.layout import Packed, StepMean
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

    def is_higher_better(self, key: str) -> bool:
        return False


class Tally:
    """Everything that is reported of a head, added up since the last `reset`.

    Attributes:
        metrics: For `head.update_metrics`.
        losses: Replaces the head's means over steps, which a short last batch would skew.
    """

    def __init__(self, head: Head) -> None:
        self.metrics = head.metrics(regularization_losses=[0.0])
        step_means = _step_means(self.metrics)
        parts = [key for key, mean in step_means.items() if not mean.is_penalty]
        penalty_keys = [key for key, mean in step_means.items() if mean.is_penalty]
        # A head that is not ours may have a Keras metric for the penalty, or none at all.
        penalty_keys += self.metrics.keys() & {head._key(_PENALTY)}
        self._penalty_key = penalty_keys[0] if penalty_keys else _PENALTY
        self._has_penalty = False  # Whether the layers have a penalty shows only once they run.
        self.losses = Accumulator(RowMeans(["loss", *parts, self._penalty_key]))
        self._reported = {k: v for k, v in self.metrics.items() if k not in self.losses.layout.keys}
        self._all_results = tf.function(self.metric_results, autograph=False)
        self._only_evaluates = any(each._trains_without_metrics for each in head._output_heads)

    def has_metrics(self, training: bool) -> bool:
        """Whether steps of this kind feed the metrics, or only the losses."""
        return not (training and self._only_evaluates)

    def add_losses(
        self,
        losses: Losses,
        penalty: tf.Tensor | None,
        rows: tf.Tensor,
        all_rows: tf.Tensor,
    ) -> None:
        """Adds a replica's share of a step's losses; it had `rows` of the step's `all_rows`."""
        self._has_penalty |= penalty is not None
        shares = {**losses.by_tag, "loss": losses.total}
        shares[self._penalty_key] = 0.0 if penalty is None else penalty
        stacked = tf.stack([tf.cast(shares[key], tf.float32) for key in self.losses.layout.keys])
        values = tf.concat([[rows], stacked * all_rows], 0)
        self.losses.add(Packed(None, None, values[None]))

    def mean_losses(self, sums: tf.Tensor) -> dict[str, tf.Tensor]:
        """The losses by key, from a `losses.state()` or any sum of its increments."""
        means = self.losses.layout.results(sums)
        return {k: v for k, v in means.items() if self._has_penalty or k != self._penalty_key}

    def metric_results(self) -> dict[str, tf.Tensor]:
        return {key: metric.result() for key, metric in self._reported.items()}

    def results(self) -> dict[str, Any]:
        """Every loss and metric as a float, or as an array if it is not a scalar."""
        tensors = self.mean_losses(self.losses.state())
        if not self._only_evaluates or any(
            each.state().numpy().any() for each in self._accumulators()[1:]
        ):
            tensors |= self._all_results()
        return {k: v.numpy() if v.shape.rank else float(v) for k, v in tensors.items()}

    @property
    def keys(self) -> list[str]:
        return [*self.mean_losses(tf.ones(self.losses.layout.size)), *self._reported]

    @property
    def higher_is_better(self) -> dict[str, bool]:
        """Which way is an improvement, for each key where one way is."""
        directions = namesakes.directions(self._reported)
        for key, metric in self._reported.items():
            if (declared := getattr(metric, "higher_is_better", None)) is not None:
                directions[key] = declared
        return directions | dict.fromkeys(self.losses.layout.keys, False)

    @property
    def size(self) -> int:
        """How many sums the metrics are computed from."""
        return sum(accumulator.layout.size for accumulator in self._accumulators())

    @property
    def keeps_rows(self) -> bool:
        """Whether a metric goes through all the rows so far to give its result."""
        return any(accumulator.keeps_rows for accumulator in self._accumulators())

    @property
    def has_intervals(self) -> bool:
        """Those take twenty times as long to read as the metrics alone."""
        return any(getattr(each.layout, "estimates", None) for each in self._accumulators())

    def reset(self) -> None:
        for accumulator in self._accumulators():
            accumulator.reset()
        for metric in self.metrics.values():
            if not isinstance(metric, RunningMetric):
                metric.reset_state()

    def _accumulators(self) -> list[Accumulator]:
        """The accumulators, in one order for every worker, since a reset is a collective op."""
        ours = [metric for metric in self.metrics.values() if isinstance(metric, RunningMetric)]
        return [self.losses, *dict.fromkeys(metric.accumulator for metric in ours)]


def _step_means(metrics: Metrics) -> dict[str, StepMean]:
    """The layouts of those metrics that are a loss's mean over steps."""
    ours = {k: m.accumulator.layout for k, m in metrics.items() if isinstance(m, RunningMetric)}
    return {key: layout for key, layout in ours.items() if isinstance(layout, StepMean)}


def scalars(results: Mapping[str, Any]) -> dict[str, Any]:
    """The results that progress bars and summaries can show."""
    return {key: value for key, value in results.items() if not len(getattr(value, "shape", ()))}
