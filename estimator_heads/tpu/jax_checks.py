"""The mistakes that show only in a lowered step, where loops and functions hide nothing."""

import tensorflow as tf

from estimator_heads.jax_runtime.module import Module
from estimator_heads.tpu import agreement
from estimator_heads.tpu.findings import ProgramError, described
from estimator_heads.tpu.lowering import COPY, Lowering


def checked_module(lowering: Lowering, shards: int) -> Module:
    """The step, if so many shards can run it and send their results."""
    module = Module(lowering.step())
    for position in module.unfixed_results:
        tensor = lowering.shard.sent[position]
        problem = f"the size of {described(tensor.op)} depends on the data."
        raise ProgramError("outfeed-shape", problem)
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
