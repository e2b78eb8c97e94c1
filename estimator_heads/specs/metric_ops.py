"""Reads a spec's `eval_metric_ops`, which may hold every kind of metric."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from estimator_heads import keras_graph
from estimator_heads.compat import keras_compat

MetricOps = dict[str, tuple[Any, Any]]


def as_pairs(metrics: Mapping[str, object] | None) -> MetricOps:
    """`(value, update_op)` pairs, from such pairs, `head.metrics()` objects and Keras metrics."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise TypeError(f"eval_metric_ops must be a dict, got {metrics!r}.")
    objects = {key: each for key, each in metrics.items() if keras_compat.is_keras(each, "Metric")}
    pairs = keras_graph.evaluation_pairs(objects)
    return {key: pairs.get(key) or _checked_pair(key, metrics[key]) for key in metrics}


def _checked_pair(key: str, pair: object) -> tuple[Any, Any]:
    if not (
        isinstance(pair, tuple)
        and len(pair) == 2
        and all(tf.is_tensor(x) or isinstance(x, tf.Operation) for x in tf.nest.flatten(pair))
    ):
        raise TypeError(
            f"eval_metric_ops[{key!r}] must be a Keras metric or a (value, update_op) pair of "
            f"tensors, got {pair!r}."
        )
    return pair
