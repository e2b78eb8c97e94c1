"""Questions about the data flow of a graph that is being built."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import util

import tensorflow as tf

from estimator_heads.compat import graph_internals
from estimator_heads.type_aliases import Fetch

CALLS = {"Case", "If", "StatefulPartitionedCall", "While"}
"""The ops that run functions which can use variables."""

VARIABLES = {"VarHandleOp", "VariableV2"}
"""The ops that own a variable."""

_PASSES_A_HANDLE = {"Identity", "Enter", "RefEnter", "Switch", "RefSwitch", "TPUReplicatedInput"}
_WRITES = ("Assign", "Apply", "SparseApply", "Scatter")
_LIBRARIES = ("tensorflow", "keras", "tf_keras", "estimator_heads")


def ancestors(
    ops: Iterable[tf.Operation],
    stop: Callable[[tf.Operation], bool] = lambda op: False,
    controls: bool = True,
) -> set[tf.Operation]:
    """The ops, and all that must run before them, looking no further than an op that `stop`s.

    Without `controls`, only those whose values they use.
    """
    found, level = set(), set(ops)
    while level:
        found |= level
        level = {op for op in level if not stop(op)}
        sources = {tensor.op for op in level for tensor in op.inputs}
        level = sources.union(*(op.control_inputs for op in level if controls)) - found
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


def with_bodies(ops: Iterable[tf.Operation]) -> Iterator[tf.Operation]:
    """The ops, and those of the loops, branches and functions that they call, at any depth."""
    for op in ops:
        yield op
        for body in graph_internals.called_graphs(op):
            yield from with_bodies(body.get_operations())


def in_data_order(
    last: tf.Operation, stop: Callable[[tf.Operation], bool] = lambda op: False
) -> list[tf.Operation]:
    """The op and those that it is computed from, each after its inputs, up to any that `stop`."""
    ordered, seen, stack = [], set(), [(last, False)]
    while stack:
        op, has_its_inputs = stack.pop()
        if has_its_inputs:
            ordered.append(op)
        elif op not in seen:
            seen.add(op)
            stack.append((op, True))
            stack += [] if stop(op) else [(tensor.op, False) for tensor in op.inputs]
    return ordered


def is_random(op: tf.Operation) -> bool:
    return "Random" in op.type or op.type.endswith(("TruncatedNormal", "Multinomial"))


def described(op: tf.Operation) -> str:
    """An op's name and type, and the line of the program that built it."""
    frames = [each for each in op.traceback or () if not each.filename.startswith(_libraries())]
    line = f", built at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"{op.name} ({op.type}){line}"


@functools.cache
def _libraries() -> tuple[str, ...]:
    specs = filter(None, map(util.find_spec, _LIBRARIES))
    return tuple(os.path.join(os.path.dirname(spec.origin or ""), "") for spec in specs)


def copy_of(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    """A new op like this one, on other inputs. A `GradientTape` that is recording sees it."""
    attributes = {name: value for name, value in op.node_def.attr.items() if name != "_class"}
    dtypes = [tensor.dtype for tensor in op.outputs]
    with tf.control_dependencies(op.control_inputs):
        return graph_internals.create_op(op.type, inputs, dtypes, attributes)


def ops_of(structure: object) -> list[tf.Operation]:
    """The ops that give the tensors in any nesting. Whatever belongs to no graph is left out."""
    if isinstance(structure, Mapping | list | tuple):
        # Not `tf.nest`, which sorts a dict's keys. A MultiHead's may mix tuples and strings.
        entries = structure.values() if isinstance(structure, Mapping) else structure
        return [op for entry in entries for op in ops_of(entry)]
    ops = []
    for leaf in tf.nest.flatten(structure):
        if isinstance(leaf, tf.Operation):
            ops.append(leaf)
        elif isinstance(leaf, tf.SparseTensor | tf.RaggedTensor | tf.IndexedSlices):
            ops += ops_of(leaf.values)
        elif tf.is_symbolic_tensor(leaf):
            ops.append(leaf.op)
        elif isinstance(leaf, tf.Variable):  # An assignment gives a variable, whose op does it.
            ops += [part.op for part in parts(leaf) if is_in_a_graph(part)]
    return ops


@contextlib.contextmanager
def new_ops() -> Iterator[list[tf.Operation]]:
    """A list that, after the block, holds the ops that the block built."""
    start, built = tf.compat.v1.get_default_graph().version, list[tf.Operation]()
    yield built
    built += ops_since(start)


def ops_since(version: int) -> list[tf.Operation]:
    """The ops that the current graph has gained since it had this `version`."""
    return list(tf.compat.v1.get_default_graph().get_operations()[version:])


def after(result: Fetch, others: Iterable[Fetch]) -> Fetch:
    """`result`, with its value if it has one, once the `others` have run too."""
    if isinstance(result, tf.Operation) or not tf.is_tensor(result):
        return tf.group(result, *others)
    with tf.control_dependencies([tf.group(*others)]):
        return tf.identity(result)


def gate_of(call: tf.Operation) -> tf.Operation:
    """A new op that a loop, branch or function call waits for, to be delayed in its place.

    A call cannot be delayed directly. TensorFlow removes a control input that a data input seems
    to imply, and then inlines the call, which frees the writes that do not use that data. So the
    call waits for an assertion, which is never removed, and the assertion waits for the rest.
    """
    with graph_internals.beside(call):
        gate = tf.raw_ops.Assert(condition=True, data=[0])
    graph_internals.add_control_input(call, gate)
    return gate


def parts(variable: tf.Variable) -> tuple[tf.Variable, ...]:
    """The copy of a distributed variable on each local device, or a plain variable by itself."""
    return tuple(getattr(variable, "values", [variable]))


def is_in_a_graph(variable: tf.Variable) -> bool:
    """Whether a variable belongs to some v1 graph, and not to eager mode."""
    handle = getattr(parts(variable)[0], "handle", None)  # A v1 reference variable has none.
    return handle is None or bool(tf.is_symbolic_tensor(handle))


def belongs_to(variable: object, graph: tf.Graph) -> bool:
    """Whether this is a variable of that graph."""
    first = parts(variable)[0] if isinstance(variable, tf.Variable) else None
    return first is not None and is_in_a_graph(first) and first.graph is graph


def initial_value(variable: tf.Variable) -> tf.Tensor:
    """The tensor that a variable's initializer assigns, which can be fed."""
    return variable.initializer.inputs[1]


def checkpoint_name(variable: tf.Variable) -> str:
    return str(variable.name.partition(":")[0])


def variable_op(handle: tf.Tensor) -> tf.Operation:
    """The op that owns a variable, from its handle as seen in any loop, branch or function."""
    handle = _first_in_its_graph(handle)
    captures = getattr(handle.graph, "captures", ()) if handle.op.type == "Placeholder" else ()
    outer = next((outer for outer, inner in captures if inner is handle), None)
    return variable_op(outer) if tf.is_symbolic_tensor(outer) else handle.op


def written_handles(op: tf.Operation) -> list[tf.Tensor]:
    """The handles, in the op's own graph, of the variables that it assigns to."""
    kind = op.type
    if kind in CALLS:
        read_only = graph_internals.read_only_inputs(op)
        inputs = [tensor for index, tensor in enumerate(op.inputs) if index not in read_only]
        return [_first_in_its_graph(tensor) for tensor in inputs if tensor.dtype == tf.resource]
    if kind.removeprefix("Resource").startswith(_WRITES) and kind != "ScatterNd":
        return [_first_in_its_graph(op.inputs[0])]
    return []


def written_variables(op: tf.Operation) -> list[tf.Operation]:
    """The ops that own the variables that `op` assigns to."""
    return [variable_op(handle) for handle in written_handles(op)]


def accesses(handle: tf.Tensor) -> set[tf.Operation]:
    """The ops of the handle's graph that read or write its variable."""
    passing = descendants([handle.op], stop=lambda op: op.type not in _PASSES_A_HANDLE)
    users = {user for op in passing for tensor in op.outputs for user in tensor.consumers()}
    return users - passing


def make_local(variable: tf.Variable, *, saved: bool) -> None:
    """Has every session initialize a variable afresh. Unless it is `saved`, checkpoints omit it."""
    graph, keys = tf.compat.v1.get_default_graph(), tf.compat.v1.GraphKeys
    if not is_collected(variable, keys.LOCAL_VARIABLES):
        graph.add_to_collection(keys.LOCAL_VARIABLES, variable)
    if not saved:
        global_variables = graph.get_collection_ref(keys.GLOBAL_VARIABLES)
        global_variables[:] = [other for other in global_variables if other is not variable]


def is_collected(variable: tf.Variable, key: str) -> bool:
    return any(variable is other for other in tf.compat.v1.get_collection_ref(key))


def _first_in_its_graph(handle: tf.Tensor) -> tf.Tensor:
    while handle.op.type in _PASSES_A_HANDLE:
        handle = handle.op.inputs[0]
    return handle
