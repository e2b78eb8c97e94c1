"""The mistakes that show only in a lowered step, where loops and functions hide nothing.

`agreement` reads the graph for both engines, and refuses what it can see there. This goes on where
that had to stop.
"""

import tensorflow as tf

from estimator_heads.graphs import described
from estimator_heads.jax_runtime.module import Module
from estimator_heads.tpu import agreement
from estimator_heads.tpu.findings import ProgramError
from estimator_heads.tpu.lowering import COPY, Lowering


def checked_module(lowering: Lowering, shards: int) -> Module:
    """The step, if so many shards can run it and send their results."""
    module = Module(lowering.step())
    for position in module.unfixed_results:
        tensor = lowering.shard.sent[position]
        problem = f"the size of {described(tensor.op)} depends on the data."
        raise ProgramError("outfeed-shape", problem)
    from_the_end = filter(
        lambda name: _counts_from_the_end(lowering.op_named(name)), module.slices_of_unfixed
    )
    for name in (*module.windows_on_unfixed, *from_the_end):
        raise ProgramError(
            "compile-error",
            f"XLA cannot take {lowering.described(name)}, whose input's size depends on the data.",
            "Keep every row, and multiply by the mask in place of tf.boolean_mask or tf.where.",
        )
    if shards == 1:
        return module
    for name in module.divergence.sums_in_branches:
        raise agreement.sum_in_a_branch(name.removeprefix(COPY))
    graph = lowering.variables[0].graph
    trainable = {
        each.op for each in graph.get_collection(tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES)
    }
    unsynced = trainable.intersection(
        lowering.variables[i].op for i in module.divergence.from_own_rows
    )
    if module.step.is_training and unsynced:
        agreement.warn_of_unsynced(sorted(op.name for op in unsynced))
    return module


def _counts_from_the_end(op: tf.Operation | None) -> bool:
    """XLA would count from the end of the largest size that the tensor can have."""
    begin = tf.get_static_value(op.inputs[1]) if op and op.type == "StridedSlice" else None
    return begin is not None and bool((begin < 0).any())
