"""Finds what is wrong in a TPUEstimator graph.

XLA's CPU kernels stand in for its TPU kernels, which the stock wheel does not register.
"""

import functools
from collections.abc import Iterable, Iterator

import tensorflow as tf

from estimator_heads import compat, graphs
from estimator_heads.compat import graph_internals

# These ops are rewritten before compiling or exist only for TPUs, so they have no CPU kernel.
_TPU_RUNTIME_OPS = {
    *("TPUReplicateMetadata", "TPUReplicatedInput", "TPUReplicatedOutput", "TPUCompilationResult"),
    *("InfeedDequeueTuple", "OutfeedEnqueueTuple", "CrossReplicaSum", "AllToAll"),
    *("CollectivePermute", "Enter", "Exit", "Switch", "Merge", "NextIteration", "LoopCond"),
    "ControlTrigger",
}
_DROPPED_BY_XLA = {"Assert", "CheckNumerics"}
# TensorFlow checks the infeed against this list. Holding the outfeed to it is our own caution.
_FEEDABLE_DTYPES = {
    *(tf.bool, tf.int8, tf.uint8, tf.int32, tf.uint32, tf.int64),
    *(tf.bfloat16, tf.float32, tf.complex64),
}

Fault = tuple[str, tf.Operation | None]
"""A kind of finding, and the op at fault, or `None` for the train op as a whole."""

_Callers = tuple[tf.Operation, ...]
"""The loops, branches and function calls that an op is inside, outermost first."""


def faults(graph: tf.Graph, training: bool) -> Iterator[Fault]:
    """Each fault's kind and op. Unused ops count too: XLA rejects them on a CPU."""
    _register_xla_kernels()
    ops = _outermost_ops(graph)
    device_ops = dict(_with_bodies(filter(_on_tpu, ops), callers=()))
    for op in device_ops:
        if kind := _fault_kind(op):
            yield kind, op
    for op in (*filter(_bypasses_the_outfeed, ops), *_added_to_finished_loops(device_ops)):
        yield "host-reads-tpu", op
    if training:
        yield from _training_faults(graph, device_ops)


def _outermost_ops(graph: tf.Graph) -> list[tf.Operation]:
    """The graph's ops, and those of a loop on the host, which is where ours replicates a step."""
    ops = graph.get_operations()
    loops = [op for op in ops if op.type == "While" and not _on_tpu(op)]
    bodies = [body.get_operations() for op in loops for body in graph_internals.called_graphs(op)]
    return [*ops, *(op for body in bodies if any(map(_on_tpu, body)) for op in body)]


def _fault_kind(op: tf.Operation) -> str | None:
    """Why a TPU could not run this op, or `None` if it could."""
    returned = [tensor for tensor in op.outputs if _is_read_by(tensor, "TPUReplicatedOutput")]
    sent = op.inputs if op.type == "OutfeedEnqueueTuple" else returned
    if any(tensor.dtype not in _FEEDABLE_DTYPES for tensor in sent):
        return "outfeed-dtype"
    if not all(tensor.shape.is_fully_defined() for tensor in sent):
        return "outfeed-shape"
    if _gives_a_shard_its_batch(op) and any(tensor.dtype == tf.string for tensor in op.outputs):
        return "strings"
    if op.type in _TPU_RUNTIME_OPS | _DROPPED_BY_XLA:
        return None
    dtypes = {tensor.dtype for tensor in (*op.inputs, *op.outputs)}
    if "Summary" in op.type:
        return "summary"
    if "Table" in op.type:
        return "lookup-table"
    if op.type in ("VarHandleOp", "VariableV2"):
        return "variable-in-loop"
    if not compat.has_kernel(op, "XLA_CPU_JIT"):
        return "strings" if tf.string in dtypes else "no-xla-kernel"
    return "float64" if tf.float64 in dtypes else None


def _training_faults(graph: tf.Graph, device_ops: dict[tf.Operation, _Callers]) -> Iterator[Fault]:
    """The ways in which the train op would run without training one model."""
    train_ops = [getattr(update, "op", update) for update in graph.get_collection("_tpu_train_op")]
    # Our TPUEstimator has no such collection, and replicates only the ops that run.
    running = graphs.ancestors(train_ops) if train_ops else set(device_ops)
    # Each variable that a step writes, with the op that writes it and the calls around that op.
    writes = [
        (variable.name, {op, *callers})
        for op, callers in device_ops.items()
        if op.type not in graphs.CALLS and running.intersection([op, *callers])
        for variable in graphs.written_variables(op)
    ]
    written = {name for name, _ in writes}
    if tf.compat.v1.train.get_global_step(graph).op.name not in written:
        yield "step-not-advanced", None
    trainable = {variable.op.name for variable in graph.get_collection("trainable_variables")}
    if not trainable & written:
        yield "nothing-trained", None
    # What depends on a shard's own rows, with no sum across shards between, differs by shard.
    infeed = [op for op in device_ops if _gives_a_shard_its_batch(op)]
    per_shard = graphs.descendants(infeed, stop=lambda op: op.type == "CrossReplicaSum")
    unsynced = [op for name, writers in writes if name in trainable for op in writers & per_shard]
    if unsynced:
        yield "no-gradient-sync", unsynced[0]


def _with_bodies(
    ops: Iterable[tf.Operation], callers: _Callers
) -> Iterator[tuple[tf.Operation, _Callers]]:
    """The ops, and those of the loops, branches and functions that they call."""
    for op in ops:
        if "_xla_outside_compilation" in op.node_def.attr:  # The op runs on the host.
            continue
        yield op, callers
        for body in graph_internals.called_graphs(op):
            arguments = {tensor.op for tensor in body.inputs}
            inner = [inner for inner in body.get_operations() if inner not in arguments]
            yield from _with_bodies(inner, (*callers, op))


def _added_to_finished_loops(device_ops: Iterable[tf.Operation]) -> Iterator[tf.Operation]:
    """The ops that a host function built on a tensor from inside the device's loop.

    TensorFlow puts such an op into the loop's body, after its outputs, where it never runs.
    """
    bodies = {op.graph for op in device_ops if getattr(op.graph, "outputs", None)}
    for body in bodies:
        ops = body.get_operations()
        last_output = max(ops.index(tensor.op) for tensor in body.outputs)
        yield from (op for op in ops[last_output + 1 :] if op.inputs)


def _bypasses_the_outfeed(op: tf.Operation) -> bool:
    """Whether this is a host op that uses a device op directly."""
    if _on_tpu(op) or op.type in _TPU_RUNTIME_OPS:
        return False
    sources = [tensor.op for tensor in op.inputs]
    # `tpu.replicate` itself orders its results after the device's ops.
    if not any(source.type == "TPUReplicatedOutput" for source in sources):
        sources += op.control_inputs
    return any(source.graph is not op.graph or _on_tpu(source) for source in sources)


def _is_read_by(tensor: tf.Tensor, op_type: str) -> bool:
    return any(op.type == op_type for op in tensor.consumers())


def _gives_a_shard_its_batch(op: tf.Operation) -> bool:
    is_an_argument = any(tensor.op.type == "TPUReplicatedInput" for tensor in op.inputs)
    return bool(is_an_argument or op.type == "InfeedDequeueTuple")


def _on_tpu(op: tf.Operation) -> bool:
    return "_tpu_replicate" in op.node_def.attr


@functools.cache
def _register_xla_kernels() -> None:
    with compat.eager_mode():  # XLA registers its kernels on first use.
        tf.function(tf.negative, jit_compile=True, autograph=False)(tf.constant(1.0))
