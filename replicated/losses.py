"""How towers combine tensors to merge a loss, and what kinds of terms a loss has."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from estimator_heads import evaluation, graphs, validation
from estimator_heads.distribute.row_flow import RowFlow
from estimator_heads.replicated.split import Shard

_KEEPS_A_TERM = {"Cast", "Identity", "Neg", "Reshape", "Squeeze"}
_ADDS_TERMS = {"Add", "AddN", "AddV2", "Pack", "Sub", "Sum"}


@dataclasses.dataclass
class TowerCopies:
    """The towers, as `loss_merging.Copies`. A tower with a borrowed row contributes nothing."""

    shards: Sequence[Shard]
    has_warned: bool = False

    @property
    def rows(self) -> list[int | tf.Tensor]:
        return [shard.rows for shard in self.shards]

    def total(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.add_n(list(map(Shard.unless_borrowed, self.shards, values)))

    def join(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.concat(list(map(Shard.own_rows, self.shards, values)), 0)

    def warn(self, op: tf.Operation, reason: str) -> None:
        if not self.has_warned:
            validation.warn(
                f"replicate_model_fn: the loss may differ from one device's at {op.name!r} "
                f"({op.type}): {reason}. Compute it from eh.whole_batch of its inputs, and "
                "measure the result with eh.check_towers."
            )
        self.has_warned = True


def kinds_of_terms(loss: tf.Tensor, flow: RowFlow) -> set[str]:
    """What a loss adds up: a `mean` or `sum` of rows, a `penalty`, a `weighted` mean or `other`.

    Gradients that the towers took by themselves can be combined only for means, or only for sums.
    """
    op = loss.op
    if op not in flow.local:
        return set() if evaluation.constant_value(loss) is not None else {"penalty"}
    if any(tensor.op in flow.with_rows for tensor in op.inputs):
        return {{"Mean": "mean", "Sum": "sum", "L2Loss": "sum"}.get(op.type, "other")}
    local = [tensor for tensor in op.inputs if tensor.op in flow.local]
    if op.type in _KEEPS_A_TERM | _ADDS_TERMS:
        terms = op.inputs if op.type in _ADDS_TERMS else op.inputs[:1]
        return set().union(*(kinds_of_terms(term, flow) for term in terms))
    if op.type == "Mul" and len(local) == 1:
        return kinds_of_terms(local[0], flow)
    if op.type not in ("RealDiv", "DivNoNan"):
        return {"other"}
    numerator, denominator = kinds_of_terms(op.inputs[0], flow), op.inputs[1].op
    if denominator not in flow.local:
        return numerator
    sources = graphs.in_data_order(denominator, stop=lambda each: each.type in ("Shape", "Size"))
    counts_rows = set(flow.sources).isdisjoint(sources)
    return {"mean" if counts_rows and numerator == {"sum"} else "weighted"}
