"""Finds what is wrong in a TPUEstimator graph.

XLA's CPU kernels stand in for its TPU kernels, which the stock wheel does not register.
"""

import functools
from collections.abc import Iterable, Iterator

import tensorflow as tf

from estimator_heads import compat, graphs
from estimator_heads.compat import graph_internals

# Rewritten by the TPU bridge or registered only for TPUs, so there is no kernel to look up.
_PLUMBING = {
    *("TPUReplicateMetadata", "TPUReplicatedInput", "TPUReplicatedOutput", "TPUCompilationResult"),
    *("InfeedDequeueTuple", "OutfeedEnqueueTuple", "CrossReplicaSum", "AllToAll"),
    *("CollectivePermute", "Enter", "Exit", "Switch", "Merge", "NextIteration", "LoopCond"),
    "ControlTrigger",
}
_DROPPED_BY_XLA = {"Assert", "CheckNumerics"}
# TensorFlow checks the infeed against this list. Holding the outfeed to it is our own caution.
_FEEDABLE = {
    *(tf.bool, tf.int8, tf.uint8, tf.int32, tf.uint32, tf.int64),
    *(tf.bfloat16, tf.float32, tf.complex64),
}

Fault = tuple[str, tf.Operation | None]
_Callers = tuple[tf.Operation, ...]


def faults(graph: tf.Graph, training: bool) -> Iterator[Fault]:
    """Each fault's kind and op. Unused ops count too: XLA rejects them on a CPU."""
    _register_xla_kernels()
    ops = graph.get_operations()
    device = dict(_with_bodies(filter(_on_tpu, ops), ()))
    yield from ((kind, op) for op in device if (kind := _fault(op)))
    yield from (("host-reads-tpu", op) for op in ops if _bypasses_the_outfeed(op))
    yield from (("host-reads-tpu", op) for op in _added_late(device))
    if training:
        yield from _training_faults(graph, device)


def _fault(op: tf.Operation) -> str | None:
    if op.type == "OutfeedEnqueueTuple":
        if any(tensor.dtype not in _FEEDABLE for tensor in op.inputs):
            return "outfeed-dtype"
        if not all(tensor.shape.is_fully_defined() for tensor in op.inputs):
            return "outfeed-shape"
    if op.type in _PLUMBING | _DROPPED_BY_XLA:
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


def _training_faults(graph: tf.Graph, device: dict[tf.Operation, _Callers]) -> Iterator[Fault]:
    updates = [getattr(update, "op", update) for update in graph.get_collection("_tpu_train_op")]
    running = graphs.ancestors(updates)
    writes = [
        (variable.name, {op, *callers})
        for op, callers in device.items()
        if op.type not in graphs.CALLS and running.intersection([op, *callers])
        for variable in graphs.written_variables(op)
    ]
    if tf.compat.v1.train.get_global_step(graph).op.name not in dict(writes):
        yield "step-not-advanced", None
    trainable = {variable.op.name for variable in graph.get_collection("trainable_variables")}
    if not trainable.intersection(dict(writes)):
        yield "nothing-trained", None
    infeed = [op for op in device if op.type == "InfeedDequeueTuple"]
    unsynced = graphs.descendants(infeed, stop=lambda op: op.type == "CrossReplicaSum")
    culprits = [op for name, chain in writes if name in trainable for op in chain & unsynced]
    if culprits:
        yield "no-gradient-sync", culprits[0]


def _with_bodies(
    ops: Iterable[tf.Operation], callers: _Callers
) -> Iterator[tuple[tf.Operation, _Callers]]:
    """The ops, and those of the loops, branches and functions that they call."""
    for op in ops:
        if "_xla_outside_compilation" in op.node_def.attr:
            continue
        yield op, callers
        for body in graph_internals.called_graphs(op):
            arguments = {tensor.op for tensor in body.inputs}
            inner = [inner for inner in body.get_operations() if inner not in arguments]
            yield from _with_bodies(inner, (*callers, op))


def _added_late(device: Iterable[tf.Operation]) -> Iterator[tf.Operation]:
    """A host function's op on a loop's tensor lands in the finished loop, where it never runs."""
    for body in {op.graph for op in device if getattr(op.graph, "outputs", None)}:
        ops = body.get_operations()
        late = ops[max(ops.index(tensor.op) for tensor in body.outputs) + 1 :]
        yield from (op for op in late if op.inputs)


def _bypasses_the_outfeed(op: tf.Operation) -> bool:
    if _on_tpu(op) or op.type in _PLUMBING:
        return False
    sources = [tensor.op for tensor in op.inputs]
    # `tpu.replicate` itself orders its results after the device's ops.
    if not any(source.type == "TPUReplicatedOutput" for source in sources):
        sources += op.control_inputs
    return any(source.graph is not op.graph or _on_tpu(source) for source in sources)


def _on_tpu(op: tf.Operation) -> bool:
    return "_tpu_replicate" in op.node_def.attr


@functools.cache
def _register_xla_kernels() -> None:
    with compat.eager_mode():  # XLA registers its kernels on first use.
        tf.function(tf.negative, jit_compile=True, autograph=False)(tf.constant(1.0))
