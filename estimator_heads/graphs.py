"""Questions about a graph that is being built."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

_PASSES_A_HANDLE = {"Identity", "Enter", "RefEnter", "Switch", "RefSwitch", "TPUReplicatedInput"}
_WRITES = ("Assign", "Apply", "SparseApply", "Scatter")
CALLS = {"If", "StatefulPartitionedCall"}


def ancestors(ops: Iterable[tf.Operation], depth: float = float("inf")) -> set[tf.Operation]:
    """The ops, and those up to `depth` edges before them that must run first."""
    found, level = set(), set(ops)
    while level and depth >= 0:
        found |= level
        level = {tensor.op for op in level for tensor in op.inputs} | {
            control for op in level for control in op.control_inputs
        }
        level, depth = level - found, depth - 1
    return found


def descendants(
    ops: Iterable[tf.Operation], stop: Callable[[tf.Operation], bool] = lambda op: False
) -> set[tf.Operation]:
    """The ops, and those that compute from their outputs, never going into an op that `stop`s."""
    found, level = set(), set(ops)
    while level:
        found |= level
        users = {user for op in level for tensor in op.outputs for user in tensor.consumers()}
        level = {user for user in users - found if not stop(user)}
    return found


@contextlib.contextmanager
def new_ops() -> Iterator[list[tf.Operation]]:
    """A list that, after the block, holds the ops that the block built."""
    graph = tf.compat.v1.get_default_graph()
    start, built = len(graph.get_operations()), list[tf.Operation]()
    yield built
    built += graph.get_operations()[start:]


def variable_op(handle: tf.Tensor) -> tf.Operation:
    """The op that owns a variable, from its handle as seen in any loop, branch or function."""
    while True:
        if handle.op.type in _PASSES_A_HANDLE:
            handle = handle.op.inputs[0]
            continue
        captures = getattr(handle.graph, "captures", ()) if handle.op.type == "Placeholder" else ()
        outer = next((outer for outer, inner in captures if inner is handle), None)
        if not tf.is_symbolic_tensor(outer):
            return handle.op
        handle = outer


def written_variables(op: tf.Operation) -> list[tf.Operation]:
    """The ops of the variables that `op` assigns to, or may, if it calls a function."""
    if op.type in CALLS:
        return [variable_op(tensor) for tensor in op.inputs if tensor.dtype == tf.resource]
    if op.type.removeprefix("Resource").startswith(_WRITES) and op.type != "ScatterNd":
        return [variable_op(op.inputs[0])]
    return []


def updated_variables(op: tf.Operation) -> list[tf.Operation]:
    """`written_variables`, unless `op` is an initializer, a restore or another plain overwrite."""
    variables = written_variables(op)
    if op.type not in ("Assign", "AssignVariableOp"):
        return variables
    sources = ancestors([op.inputs[1].op], depth=6)
    reads = [read for read in sources if read.type in ("ReadVariableOp", "Identity")]
    return variables if any(variable_op(read.inputs[0]) in variables for read in reads) else []


def make_local(variable: Any, *, saved: bool) -> None:
    """Has every session initialize a variable afresh; unless `saved`, checkpoints omit it."""
    graph, keys = tf.compat.v1.get_default_graph(), tf.compat.v1.GraphKeys
    if not any(variable is other for other in graph.get_collection(keys.LOCAL_VARIABLES)):
        graph.add_to_collection(keys.LOCAL_VARIABLES, variable)
    if not saved:
        globals_ = graph.get_collection_ref(keys.GLOBAL_VARIABLES)
        globals_[:] = [other for other in globals_ if other is not variable]
