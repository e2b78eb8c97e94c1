"""Turns every kind of metric into a `(value, update_op)` pair."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from estimator_heads import graphs
from estimator_heads.compat import keras_compat
from estimator_heads.metrics.running import RunningMetric

MetricOps = dict[str, tuple[Any, Any]]


def as_pairs(metrics: Mapping[str, Any] | None) -> MetricOps:
    """Pairs from a dict of pairs, `head.metrics()` objects and Keras metrics."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise TypeError(f"eval_metric_ops must be a dict, got {metrics!r}.")
    return {key: _as_pair(key, metric) for key, metric in metrics.items()}


def _as_pair(key: str, metric: Any) -> tuple[Any, Any]:
    if keras_compat.is_keras(metric, "Metric"):
        updates = metric.updates if isinstance(metric, RunningMetric) else _keras_updates(metric)
        if not updates:
            raise ValueError(f"eval_metric_ops[{key!r}] was never updated, so it would stay 0.")
        return metric.result(), updates[0] if len(updates) == 1 else tf.group(updates)
    if not (
        isinstance(metric, tuple)
        and len(metric) == 2
        and all(tf.is_tensor(x) or isinstance(x, tf.Operation) for x in tf.nest.flatten(metric))
    ):
        raise TypeError(
            f"eval_metric_ops[{key!r}] must be a Keras metric or a (value, update_op) pair of "
            f"tensors, got {metric!r}."
        )
    return metric


def _keras_updates(metric: Any) -> list[Any]:
    variables = [keras_compat.tf_variable(variable) for variable in metric.variables]
    for variable in variables:
        graphs.make_local(variable, saved=False)
    if not keras_compat.is_keras_3(metric):
        return list(metric.updates)
    # Keras 3 builds its assignments and keeps no record of them.
    parts = tf.distribute.get_strategy().experimental_local_results
    owners = {part.op for variable in variables for part in parts(variable)}
    ops = tf.compat.v1.get_default_graph().get_operations()
    updates = [
        op
        for op in ops
        if owners.intersection(graphs.written_variables(op)) and graphs.updated_variables(op)
    ]
    overwrites = {
        tuple(op.inputs[i].ref() for i in (0, 1)) for op in updates if op.type == "AssignVariableOp"
    }
    if len(overwrites) > len({handle for handle, _ in overwrites}):
        raise ValueError(
            f"In a graph, Keras 3's {metric.name!r} would lose all but one of its update_state "
            "calls. Call it once, on concatenated values."
        )
    # A count of rows of known shape needs no input, so it would run once more as the input ends.
    with tf.control_dependencies([tensor for op in updates for tensor in op.inputs]):
        return [
            tf.raw_ops.AssignVariableOp(resource=op.inputs[0], value=op.inputs[1])
            if op.type == "AssignVariableOp"
            else op
            for op in updates
        ]
