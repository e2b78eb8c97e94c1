"""Merges the hand-written losses of `tf.distribute` replicas, with the merger that towers use.

Optimizers add up the replicas' gradients, so each replica must differentiate its share of the whole
batch's loss. Unlike a tower's program, a replica's may have been written with that in mind.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence

import tensorflow as tf

from estimator_heads import compat, graphs, validation
from estimator_heads.compat import graph_internals
from estimator_heads.distribute import joining, replicas
from estimator_heads.distribute.loss_merging import Facts, LossMerger, Tensors
from estimator_heads.distribute.twins import as_scaling, is_one_in

_ADDS = {"Add", "AddN", "AddV2", "Cast", "Identity", "Neg", "Sub"}
_SUMS = {"Sum", "L2Loss"}
_REMEDY = "Compute it from eh.whole_batch of its inputs, or use a head."


@dataclasses.dataclass
class ReplicaLosses:
    """The losses of the replica that this thread builds. It is also its `loss_merging.Copies`.

    Attributes:
        count: How many replicas there are, on all workers.
        rows: This replica's number of rows, alone in a list.
        sources: The ops that give its rows.
        other_sources: Those that give the rows of the other local replicas.
        batch_norm: Gives the ops of the layers that are meant to see one replica's rows.
        is_first: Whether this replica warns for all.
    """

    count: int
    rows: Sequence[int | tf.Tensor]
    sources: Collection[tf.Operation]
    other_sources: Collection[tf.Operation]
    batch_norm: Callable[[], Collection[tf.Operation]]
    is_first: bool
    _doubts: int = 0
    _mergers: list[LossMerger] = dataclasses.field(default_factory=list)

    def total(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        return replicas.differentiable_sum(values[0])

    def join(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        return replicas.current().join(values[0])

    def warn(self, op: tf.Operation, reason: str, remedy: str = _REMEDY) -> None:
        if self.is_first and not self._doubts:
            validation.warn(
                f"train_distribute: the loss may differ from one device's at {op.name!r} "
                f"({op.type}): {reason}. {remedy}"
            )
        self._doubts += 1

    def share_of(self, loss: tf.Tensor, whole_loss: tf.Tensor | None) -> tf.Tensor:
        """What stands for `loss` in this replica, so that all add up to the whole batch's.

        Args:
            whole_loss: The same loss as one device builds it for the whole batch, if it could.
        """
        shares, doubts = set(replicas.shares()), self._doubts
        if self._adds_up_shares(loss, shares):
            return loss
        if whole_loss is None:
            self.warn(loss.op, "the model_fn cannot be built for the whole batch on one device")
        else:
            merged = {*joining.joins(), *self._cross_replica_ops(loss)}
            facts = Facts(
                self.sources,
                merged,
                self.batch_norm(),
                whole_loss=whole_loss,
                shares=shares,
                replicas=self.count,
            )
            merger = _ReplicaMerger(loss, self, facts)
            whole = merger.merge([loss])
            if self._doubts == doubts:
                self._mergers.append(merger)
                return whole / self.count
        # What cannot be taken apart is added up, as `tf.distribute` expects, unless it is a mean.
        return loss / self.count if _adds_a_mean(loss) else loss

    def reported_share_of(self, loss: tf.Tensor, whole_loss: tf.Tensor | None) -> tf.Tensor:
        """`share_of` a spec's loss, which is scaled as the optimizer's was."""
        if compat.optimizer_scaled_the_loss():
            scalings = ((op, as_scaling(op)) for op in loss.consumers())
            scaled = [op for op, found in scalings if found and is_one_in(self.count, found.factor)]
            loss = scaled[-1].outputs[0] if scaled else loss * (1 / self.count)
        for merger in self._mergers:
            if loss.op is merger.flow.ops[-1]:
                return merger.merge([loss]) / self.count
        return self.share_of(loss, whole_loss)

    def _adds_up_shares(self, loss: tf.Tensor, shares: Collection[tf.Operation]) -> bool:
        """Whether a loss is a weighted sum of heads' losses, which needs no exchange."""
        op = loss.op
        if op in shares:
            return True
        if scaling := as_scaling(op):
            is_a_weight = not is_one_in(self.count, scaling.factor)
            return is_a_weight and self._adds_up_shares(scaling.operand, shares)
        return op.type in _ADDS and all(self._adds_up_shares(x, shares) for x in op.inputs)

    def _cross_replica_ops(self, loss: tf.Tensor) -> Iterator[tf.Operation]:
        """The program's own all-reduces, whose results cover the whole batch already."""
        own, others = set(self.sources), set(self.other_sources)
        for op in graphs.in_data_order(loss.op):
            inputs = {tensor.op for tensor in op.inputs}
            if op.type.startswith(("Collective", "Nccl")) or (inputs & own and inputs & others):
                yield op
            elif inputs & own:
                own.add(op)
            elif inputs & others:
                others.add(op)


class _ReplicaMerger(LossMerger):
    """Respects a division by the replica count, by the program, by Keras or by a v1 optimizer.

    The count is 1 in the whole batch's loss, which is right for a mean or a penalty. But
    `sum / batch_size / replicas` asks for the mean of the replicas' sums, and gets it.
    """

    def __init__(self, loss: tf.Tensor, replica: ReplicaLosses, facts: Facts) -> None:
        super().__init__([loss], replica, facts)
        self._by_the_count = set(filter(self._divides_by_the_count, self.flow.ops))
        self._averaged_rows = graphs.descendants(
            self._by_the_count & self.flow.with_rows, stop=lambda op: op not in self.flow.with_rows
        )
        for term in _terms(loss):
            if self._may_divide_by_the_count(term.op):
                replica.warn(
                    term.op,
                    "its last factor is taken for a division by the replica count",
                    "Use num_replicas_in_sync if it is one, and write the factor first if not.",
                )

    def _divides_by_the_count(self, op: tf.Operation) -> bool:
        scaling, twins = as_scaling(op), self.flow.twins
        if scaling is None or scaling.constant.op not in self.flow.local or scaling.factor >= 1:
            return False
        whole = as_scaling(twins[op]) if op in twins else None
        return is_one_in(self._facts.replicas, scaling.factor / (whole.factor if whole else 1))

    def _may_divide_by_the_count(self, op: tf.Operation) -> bool:
        """Whether this is `mean / 2` for two replicas, where the 2 may be a bare replica count."""
        scaling = as_scaling(op)
        if scaling is None or scaling.constant is not op.inputs[1]:
            return False
        is_bare = scaling.constant.op not in self.flow.local and not self._by_the_count
        is_of_a_sum = scaling.operand.op.type in _SUMS or scaling.operand.op in self._facts.shares
        is_of_rows = scaling.operand.op in self.flow.local and not is_of_a_sum
        return is_bare and is_of_rows and is_one_in(self._facts.replicas, scaling.factor)

    def _merge(self, tensors: Tensors) -> tf.Tensor:
        op = tensors[0].op
        if op in self._by_the_count:
            return self._on_averaged_sums(tensors[0])
        if op.type in _SUMS and op.inputs[0].op in self._averaged_rows:
            return super()._merge(tensors) / self._facts.replicas
        return super()._merge(tensors)

    def _on_averaged_sums(self, tensor: tf.Tensor) -> tf.Tensor:
        operands = [self._with_averaged_sums(each) for each in tensor.op.inputs]
        return graphs.copy_of(tensor.op, operands).outputs[tensor.value_index]

    def _with_averaged_sums(self, tensor: tf.Tensor) -> tf.Tensor:
        """`merge`, but a sum that nothing of the batch divides is a mean over the replicas."""
        op, flow = tensor.op, self.flow
        local = [each for each in op.inputs if each.op in flow.local]
        if op in self._facts.shares or not tensor.dtype.is_floating:
            return self.merge([tensor])
        if any(each.op in flow.with_rows for each in local):
            is_bare = op.type in _SUMS and op.inputs[0].op not in self.seeing_the_batch
            return self.merge([tensor]) / (self._facts.replicas if is_bare else 1)
        if (len(local) == 1 or (local and op.type in _ADDS)) and not op.op_def.is_stateful:
            return self._on_averaged_sums(tensor)
        return self.merge([tensor])


def _terms(loss: tf.Tensor) -> list[tf.Tensor]:
    return [term for x in loss.op.inputs for term in _terms(x)] if loss.op.type in _ADDS else [loss]


def _adds_a_mean(loss: tf.Tensor) -> bool:
    """A product is not looked into, since its factor may be the program's own scaling."""
    for term in _terms(loss):
        bodies = graph_internals.called_graphs(term.op) if term.op.type != "While" else ()
        results = (body.outputs[term.value_index] for body in bodies)
        if term.op.type == "Mean" or any(map(_adds_a_mean, results)):
            return True
    return False
