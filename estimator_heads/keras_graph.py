"""Finds the state updates that layers build in a graph and leave for someone else to run."""

import re
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from estimator_heads import graphs

# By name, because an assignment of the user's own may be meant for a hook, not for every step.
_STATISTICS = re.compile(r"(^|/)(moving_(mean|variance|stddev)|renorm_(mean|stddev))(_\d+)?(/|$)")
_SEEDS = re.compile(r"(^|/)seed_generator_state(_\d+)?(/|$)")

# A tuple, because only collections with string keys are exported.
_SET_ASIDE = ("estimator_heads", "ops whose updates never run")


def set_aside(ops: Iterable[tf.Operation]) -> None:
    """Marks the ops of a copy of the model whose updates another copy makes."""
    tf.compat.v1.get_collection_ref(_SET_ASIDE).extend(ops)


def without_set_aside(updates: Any) -> list[Any]:
    """A flat list of the updates, in any nesting, that have not been set aside."""
    idle = set(tf.compat.v1.get_collection(_SET_ASIDE))
    flat = [] if updates is None else tf.nest.flatten(updates)
    return [update for update in flat if getattr(update, "op", update) not in idle]


def seed_updates(ops: Iterable[tf.Operation], outputs: tf.Tensor) -> list[Any]:
    """Those of the `layer_updates` that advance dropout, which can be on in any mode."""
    written = {op: graphs.written_variables(op) for op in ops}
    seeds = {op for op in written if any(_SEEDS.search(owner.name) for owner in written[op])}
    return layer_updates([op for op in written if op in seeds or not written[op]], outputs)


def layer_updates(ops: Iterable[tf.Operation], loss: tf.Tensor) -> list[Any]:
    """Those of `ops` that are in `UPDATE_OPS`, move batch norm's statistics or advance dropout."""
    collected = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.UPDATE_OPS)
    registered = {getattr(update, "op", update) for update in collected}
    ops = without_set_aside(list(ops))
    # Keras 2 builds a functional model by calling its layers on placeholders that nobody feeds.
    arguments = {tensor.op for tensor in getattr(loss.graph, "inputs", ())}
    inputs = {op for op in ops if op.type == "Placeholder"} - arguments
    unfed = graphs.descendants(inputs - graphs.ancestors([loss.op])) if inputs else set()
    updates = []
    for op in (op for op in ops if op not in unfed):
        names = [variable.name for variable in graphs.written_variables(op)]
        if op in registered:
            updates.append(op)
        elif any(map(_STATISTICS.search, names)) and _is_pending(op):
            # A branch runs only for the sake of its outputs.
            updates += map(tf.identity, op.outputs) if op.type == "If" else [op]
        elif any(map(_SEEDS.search, names)) and op.type == "AssignVariableOp" and _is_pending(op):
            # Rebuilt to wait for the forward pass, which reads the seed with an op of its own.
            with tf.control_dependencies([loss]):
                seed, advanced = op.inputs
                updates.append(tf.raw_ops.AssignVariableOp(resource=seed, value=advanced))
    return updates


def _is_pending(op: tf.Operation) -> bool:
    # A function's assignments run with it, and one that nobody reads is not part of the model.
    return op.type != "StatefulPartitionedCall" and bool(graphs.updated_variables(op))
