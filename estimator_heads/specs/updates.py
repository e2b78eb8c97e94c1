"""Finds the state updates that layers build in a graph and leave for someone else to run."""

import re
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from estimator_heads.specs import graphs

# By name, because an assignment of the user's own may be meant for a hook, not for every step.
_STATISTICS = re.compile(r"(^|/)(moving_(mean|variance|stddev)|renorm_(mean|stddev))(_\d+)?(/|$)")
_SEEDS = re.compile(r"(^|/)seed_generator_state(_\d+)?(/|$)")


def layer_updates(ops: Iterable[tf.Operation], loss: tf.Tensor) -> list[Any]:
    """Those of `ops` that are in `UPDATE_OPS`, move batch norm's statistics or advance dropout."""
    collected = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.UPDATE_OPS)
    registered = {getattr(update, "op", update) for update in collected}
    updates = []
    for op in ops:
        names = [variable.name for variable in graphs.written_variables(op)]
        if op in registered or (any(map(_STATISTICS.search, names)) and _is_pending(op)):
            updates.append(op)
        elif any(map(_SEEDS.search, names)) and op.type == "AssignVariableOp" and _is_pending(op):
            # Rebuilt to wait for the forward pass, which reads the seed with an op of its own.
            with tf.control_dependencies([loss]):
                updates.append(
                    tf.raw_ops.AssignVariableOp(resource=op.inputs[0], value=op.inputs[1])
                )
    return updates


def _is_pending(op: tf.Operation) -> bool:
    # A function's assignments run with it, and one that nobody reads is not part of the model.
    return op.type != "StatefulPartitionedCall" and bool(graphs.updated_variables(op))
