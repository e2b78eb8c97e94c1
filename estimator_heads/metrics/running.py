"""Presents each result of an accumulator as a Keras metric, as `tf.estimator`'s heads do."""

import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from estimator_heads import graphs
from estimator_heads.metrics import keys
from estimator_heads.metrics.accumulator import Accumulator
from estimator_heads.metrics.means import RowCount


class _ResultCache:
    """Computes the results that share an accumulator once, however many of them are read."""

    def __init__(self, accumulator: Accumulator) -> None:
        self.accumulator = accumulator
        self._results: Mapping[str, tf.Tensor] = {}
        # Eager results are current for as long as the accumulator keeps this fingerprint.
        self._fingerprint: tuple[int, bytes] | None = None
        # Symbolic results are current in this graph, until it gains a stateful op.
        self._graph: tf.Graph = None
        self._op_count = 0
        self._has_checked_slices = False
        self._before_reset: dict[str, tf.Tensor] = {}
        self._fingerprint_at_reset: tuple[int, bytes] | None = None

    def result(self, key: str) -> tf.Tensor:
        if not tf.executing_eagerly():
            return self._symbolic_results()[key]
        fingerprint = self.accumulator.fingerprint()
        if fingerprint == self._fingerprint_at_reset and key in self._before_reset:
            return self._before_reset[key]
        if fingerprint != self._fingerprint:
            self._results = self.accumulator.results()
            self._fingerprint, self._graph = fingerprint, None
            if not self._has_checked_slices and float(self._results.get(RowCount.name, 0)):
                self._has_checked_slices = True
                keys.warn_of_empty_slices(self._results)
        return self._results[key]

    def _symbolic_results(self) -> Mapping[str, tf.Tensor]:
        graph = tf.compat.v1.get_default_graph()
        if graph is not self._graph or any(
            op.op_def.is_stateful for op in graphs.ops_since(self._op_count)
        ):
            self._results, self._fingerprint, self._graph = self._merged_results(), None, graph
        self._op_count = graph.version
        return self._results

    def _merged_results(self) -> Any:
        context = tf.distribute.get_replica_context()
        if context is None or tf.inside_function():
            return self.accumulator.results()
        # An Estimator wants the same tensors from every replica.
        return context.merge_call(lambda _: self.accumulator.results())

    def reset(self, key: str) -> Any:
        if not tf.executing_eagerly():
            return self.accumulator.reset()
        # A loop that reads and resets one metric at a time must not find the others at zero.
        if self.accumulator.fingerprint() != self._fingerprint_at_reset:
            self.result(key)
            self._before_reset = dict(self._results)
            self.accumulator.reset()
            self._fingerprint_at_reset = self.accumulator.fingerprint()
        self._before_reset.pop(key, None)
        return None


class RunningMetric(tf.keras.metrics.Metric):  # type: ignore[misc]
    """One value of `head.metrics()`, fed by `head.update_metrics`.

    A head's metrics share their sums, so they start over together: after one is reset, the others
    keep their last result until the next update.
    """

    def __init__(self, cache: _ResultCache, key: str) -> None:
        super().__init__(name=re.sub(r"[^A-Za-z0-9_]", "_", key).lstrip("_") or "metric")
        self._cache, self.key = cache, key

    @property
    def accumulator(self) -> Accumulator:
        return self._cache.accumulator

    @property
    def higher_is_better(self) -> bool | None:
        """Which way is an improvement, or `None` if the metric does not say."""
        return self.accumulator.layout.is_higher_better(self.key)

    @property
    def updates(self) -> list[tf.Operation]:
        return self.accumulator.updates

    @property
    def variables(self) -> list[tf.Variable]:
        return [self.accumulator.variable]

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def update_state(self, *args: object, **kwargs: object) -> None:
        raise TypeError(f"Update {self.key!r} with head.update_metrics(metrics, ...).")

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def result(self) -> tf.Tensor:
        return self._cache.result(self.key)

    def reset_state(self) -> Any:
        return self._cache.reset(self.key)

    def reset_states(self) -> Any:
        return self.reset_state()


def running_metrics(accumulator: Accumulator, suffix: str = "") -> dict[str, RunningMetric]:
    """A metric for each of the accumulator's results, keyed `key + suffix`."""
    cache = _ResultCache(accumulator)
    return {key + suffix: RunningMetric(cache, key) for key in accumulator.layout.keys}
