"""Makes `tf.compat.v1.metrics` pairs and Keras metrics cover the whole batch.

Each tower updates variables of its own, so nothing races. After that, what the other towers have
counted moves into the lead's variables, from which the value is read.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from estimator_heads import graphs
from estimator_heads.replicated.outputs import check_same
from estimator_heads.replicated.tower import Towers
from estimator_heads.specs.metric_ops import MetricOps


def merge_metrics(towers: Towers, by_tower: Sequence[MetricOps]) -> MetricOps:
    check_same("eval_metric_ops keys", [sorted(metrics) for metrics in by_tower])
    lead, local = by_tower[0], towers.local_ops()
    # The others, a head's among them, are fed from tensors that are merged already.
    keys = [key for key, (_, update) in lead.items() if _writes(update) & local]
    if not keys:
        return lead
    updates = [[metrics[key][1] for key in keys] for metrics in by_tower]
    written = {owner: op for op in _writes(updates) for owner in graphs.written_variables(op)}
    copies = [c[::-1] for c in towers.variables.metric_copies.values() if c[-1].op in written]
    for owner in written.keys() - {variable.op for variables in copies for variable in variables}:
        if written[owner].type not in graphs.CALLS:
            raise ValueError(
                f"replicate_model_fn: a metric updates {owner.name!r}, which the towers share. "
                "Make the metric inside the model_fn, with local variables."
            )
    with towers.merging(), tf.control_dependencies(_ops(updates)):
        moved = tf.group([_move(towers, variables, written) for variables in copies])
    return lead | {key: (lead[key][0], moved) for key in keys}


def _move(towers: Towers, copies: list[tf.Variable], written: dict[Any, Any]) -> tf.Operation:
    lead, *others = copies
    if len(copies) != len(towers.shards) or not _only_adds(written[lead.op]):
        raise ValueError(
            f"replicate_model_fn: a metric's variables must be sums that every tower adds to, "
            f"got {written[lead.op].name!r}."
        )
    counted = [other.read_value() - other.initial_value for other in others]
    counted = [s.unless_borrowed(c) for s, c in zip(towers.shards[1:], counted, strict=True)]
    with tf.control_dependencies([lead.assign_add(tf.add_n(counted))]):
        return tf.group([other.assign(other.initial_value) for other in others])


def _only_adds(write: tf.Operation) -> bool:
    if write.type not in ("Assign", "AssignVariableOp"):
        return "Max" not in write.type and "Min" not in write.type and "Update" not in write.type
    value = write.inputs[1].op
    while value.type in ("Cast", "Identity"):
        value = value.inputs[0].op
    return value.type in ("Add", "AddV2")


def _ops(updates: Any) -> list[tf.Operation]:
    return [getattr(update, "op", update) for update in tf.nest.flatten(updates)]


def _writes(updates: Any) -> set[tf.Operation]:
    """The ops that write to a variable when these updates run."""
    return {op for op in graphs.ancestors(_ops(updates)) if graphs.written_variables(op)}
