"""Moves what the other towers' copies of a metric have counted into the lead's variables.

Each tower updates variables of its own, so nothing races. The value is read from the lead's.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import tensorflow as tf

from estimator_heads import graphs, validation

if TYPE_CHECKING:
    from estimator_heads.replicated.tower import Towers


def move_keras_counts(
    towers: "Towers", by_tower: Sequence[tuple[Sequence[tf.Variable], Sequence[tf.Operation]]]
) -> list[tf.Operation]:
    """The moves for one `update_state`, given each tower's variables and writes, lead first."""
    variables, updates = zip(*by_tower, strict=True)
    if towers.local_ops().isdisjoint(updates[0]):  # It was fed what is merged already.
        return []
    written = {owner: op for op in updates[0] for owner in graphs.written_variables(op)}
    copies = [each for each in zip(*variables, strict=True) if each[0].op in written]
    for lead, *others in copies:
        if any(other is lead for other in others) or not only_adds(written[lead.op]):
            validation.warn(
                f"replicate_model_fn: {lead.op.name!r} covers the first tower's rows alone, since "
                "it is not a sum of which each tower has its own."
            )
            return []
    towers.moved_metric_variables.update(variable.op for each in copies for variable in each)
    with towers.merging(), tf.control_dependencies(tf.nest.flatten(updates)):
        return [move(towers, each) for each in copies]


def move(towers: "Towers", copies: Sequence[tf.Variable]) -> tf.Operation:
    """An op that adds the others' counts to the first copy, and has the others start over."""
    lead, *others = copies
    counted = [
        shard.unless_borrowed(other.read_value() - other.initial_value)
        for shard, other in zip(towers.shards[1:], others, strict=True)
    ]
    with tf.control_dependencies([lead.assign_add(tf.add_n(counted))]):
        return tf.group([tf.compat.v1.assign(other, other.initial_value) for other in others])


def only_adds(write: tf.Operation) -> bool:
    """Whether a write adds to its variable, and does not, say, keep a maximum or an average."""
    if write.type not in ("Assign", "AssignVariableOp"):
        return "Max" not in write.type and "Min" not in write.type and "Update" not in write.type
    value = write.inputs[1].op
    while value.type in ("Cast", "Identity"):
        value = value.inputs[0].op
    return value.type in ("Add", "AddV2")
