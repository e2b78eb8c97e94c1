"""Turns the hand-written loss of a `tf.distribute` replica into its share of the whole batch's.

Optimizers add up the replicas' gradients, so the replicas' losses must add up to one device's.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence

import tensorflow as tf

from estimator_heads import compat, graphs, validation
from estimator_heads.distribute import joining, replicas
from estimator_heads.distribute.loss_merging import Facts
from estimator_heads.distribute.replica_merging import ADDS, ReplicaMerger, adds_a_mean
from estimator_heads.distribute.twins import as_scaling, is_one_in

_USE_WHOLE_BATCH = "Compute it from eh.whole_batch of its inputs, or use a head."
_READ_THE_COUNT = (
    "If it is the count, read num_replicas_in_sync inside the model_fn. If it is a half, write "
    "0.5 * loss."
)


@dataclasses.dataclass
class ReplicaLosses:
    """The losses of the replica that this thread builds. It is also its `loss_merging.Copies`.

    Attributes:
        count: How many replicas there are, on all workers.
        own_rows: How many rows this one has.
        sources: The ops that give its rows.
        other_sources: Those that give the rows of the other local replicas.
        batch_norm: Gives the ops of the layers that are meant to see one replica's rows.
        may_warn: True in the first replica, until it has warned.
    """

    count: int
    own_rows: int | tf.Tensor
    sources: Collection[tf.Operation]
    other_sources: Collection[tf.Operation]
    batch_norm: Callable[[], Collection[tf.Operation]]
    may_warn: bool
    _shares: dict[tf.Operation, tf.Tensor] = dataclasses.field(default_factory=dict)

    @property
    def rows(self) -> list[int | tf.Tensor]:
        return [self.own_rows]

    def total(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        return replicas.differentiable_sum(values[0])

    def join(self, values: Sequence[tf.Tensor]) -> tf.Tensor:
        return replicas.current().join(values[0])

    def warn(self, op: tf.Operation, reason: str, remedy: str = _USE_WHOLE_BATCH) -> None:
        if self.may_warn:
            validation.warn(
                f"train_distribute: the step may differ from one device's at {op.name!r} "
                f"({op.type}): {reason}. {remedy}"
            )
        self.may_warn = False

    def share_of(self, loss: tf.Tensor, ghost_loss: tf.Tensor | Exception) -> tf.Tensor:
        """What stands for `loss` in this replica.

        Args:
            ghost_loss: The same loss as one device builds it for the whole batch, or why it cannot.
        """
        shape = loss.shape if isinstance(ghost_loss, Exception) else ghost_loss.shape
        if shape.num_elements() != 1 or self._adds_up_heads(loss):
            return loss
        merged = self._merged(loss, ghost_loss)
        if merged is None:  # Then the losses are added up, as `tf.distribute` expects.
            share = loss / self.count if adds_a_mean(loss) else loss
        else:
            share = merged / self.count
        self._shares[loss.op] = share
        return share

    def reported_share_of(self, loss: tf.Tensor, ghost_loss: tf.Tensor | Exception) -> tf.Tensor:
        """`share_of` a spec's loss. A v1 optimizer may have differentiated it times 1 / count."""
        if compat.optimizer_scaled_the_loss():
            scaled = [op.outputs[0] for op in loss.consumers() if self._divides_by_the_count(op)]
            loss = scaled[-1] if scaled else loss * (1 / self.count)
        return self._shares[loss.op] if loss.op in self._shares else self.share_of(loss, ghost_loss)

    def check_gradients(self, gradients: Sequence[tf.Operation]) -> None:
        """Warns if the program goes on to average gradients that are shares already."""
        for op in (user for each in gradients for x in each.outputs for user in x.consumers()):
            if self._shares and op.type == "RealDiv" and self._divides_by_the_count(op):
                reason = "it divides by the replica count gradients that add up to one device's"
                self.warn(op, reason, "Leave the division out.")

    def is_another_replicas(self, loss: tf.Tensor) -> bool:
        ops = set(graphs.in_data_order(loss.op))
        return ops.isdisjoint(self.sources) and not ops.isdisjoint(self.other_sources)

    def _merged(self, loss: tf.Tensor, ghost_loss: tf.Tensor | Exception) -> tf.Tensor | None:
        """The whole batch's loss, unless it is unknown how the program has scaled its own."""
        if isinstance(ghost_loss, Exception):
            reason = f"for the whole batch on one device, the model_fn raises {ghost_loss!r:.200}"
            self.warn(loss.op, reason, "Take the batch size from the features.")
            return None
        facts = Facts(
            self.sources,
            merged={*joining.joins(), *self._own_all_reduces(loss)},
            batch_norm=self.batch_norm(),
            ghost_loss=ghost_loss,
            shares=set(replicas.shares()),
            replicas=self.count,
        )
        merger = ReplicaMerger(loss, self, facts)
        for op in merger.bare_replica_counts():
            if not (self.count == 2 and op.inputs[0].op.type == "Const"):
                self.warn(op, "its bare factor is taken for the replica count", _READ_THE_COUNT)
                return None
            if self.may_warn:
                tf.get_logger().warning(
                    "train_distribute: the factor of %r is taken for a half, and not for the "
                    "replica count. If it is the count, read num_replicas_in_sync in the model_fn.",
                    op.name,
                )
        return None if merger.differs_from_one_device() else merger.merge([loss])

    def _divides_by_the_count(self, op: tf.Operation) -> bool:
        scaling = as_scaling(op)
        return scaling is not None and is_one_in(self.count, scaling.factor)

    def _adds_up_heads(self, loss: tf.Tensor) -> bool:
        """Whether a loss is a weighted sum of heads' losses, and so a share already."""
        op = loss.op
        if op in replicas.shares():
            return True
        if scaling := as_scaling(op):
            return not self._divides_by_the_count(op) and self._adds_up_heads(scaling.operand)
        return op.type in ADDS and all(map(self._adds_up_heads, op.inputs))

    def _own_all_reduces(self, loss: tf.Tensor) -> Iterator[tf.Operation]:
        """The ops by which the program itself has made values that cover the whole batch."""
        own, others = set(self.sources), set(self.other_sources)
        for op in graphs.in_data_order(loss.op):
            inputs = {tensor.op for tensor in op.inputs}
            if op.type.startswith(("Collective", "Nccl")) or (inputs & own and inputs & others):
                yield op
            elif inputs & own:
                own.add(op)
            elif inputs & others:
                others.add(op)
