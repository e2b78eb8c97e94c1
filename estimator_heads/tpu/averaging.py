"""Finds where the mean of the shards' own losses is not the loss of the whole batch.

As in `tf.estimator`, shards average a hand-written loss. That is right for a weighted sum of means.
"""

from collections.abc import Collection, Iterator

import tensorflow as tf

from estimator_heads import graphs
from estimator_heads.distribute import cross_shard, joining
from estimator_heads.distribute.row_flow import SIZES, SUMS, RowFlow
from estimator_heads.distribute.terms import terms
from estimator_heads.distribute.twins import DIVISIONS


def terms_that_are_no_means(
    loss: tf.Tensor, sources: Collection[tf.Operation]
) -> Iterator[tf.Tensor]:
    """Those that a shard computes from its own rows, which `sources` give."""
    merged = {*joining.joins(), *filter(cross_shard.gives_a_sum, graphs.in_data_order(loss.op))}
    flow = RowFlow(loss, sources, merged, shares=(), twins={})

    def through(op: tf.Operation) -> list[tf.Tensor] | None:
        local = [each for each in op.inputs if each.op in flow.local]
        takes_rows = any(each.op in flow.with_rows for each in local)
        if op not in flow.local or (takes_rows and op.type in ("Mean", *SIZES)):
            return []
        is_linear = len(local) == 1 and op.type in ("Mean", "Mul", "Reshape", "Squeeze", "Sum")
        return local if is_linear and not takes_rows else None

    for term in terms(loss, through):
        # A shard's size is a constant, so a sum over a constant may be a mean.
        if term.op.type in DIVISIONS and term.op.inputs[1].op not in flow.local:
            inner = terms_that_are_no_means(term.op.inputs[0], sources)
            yield from (each for each in inner if each.op.type not in SUMS)
        else:
            yield term
