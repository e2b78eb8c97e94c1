"""Towers, and what the lead learns from the others.

The lead has the batch's first rows and is built last. Where another tower records a sum, the lead
gets the sum over all of them. From there on its graph is one device's: its loss is the whole loss,
and its train op, summaries and hooks are the ones that are kept.
"""

import collections
import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from estimator_heads import graphs, keras_graph
from estimator_heads.distribute import replicas
from estimator_heads.metrics.layout import Packed, concatenate
from estimator_heads.replicated import devices, metric_sums
from estimator_heads.replicated.graph_collections import forgetting_entries
from estimator_heads.replicated.losses import LossMerger
from estimator_heads.replicated.split import Shard
from estimator_heads.replicated.variables import SharedVariables
from estimator_heads.specs.modes import read_reduction


class Towers:
    """What the towers of one graph have in common."""

    def __init__(self, shards: Sequence[Shard], aggregation_device: str, reduction: str) -> None:
        self.shards, self.reduction = shards, reduction
        self.graph = tf.compat.v1.get_default_graph()
        self.variables = SharedVariables()
        self.records: dict[Any, list[Any]] = collections.defaultdict(list)
        self.moved_metric_variables: set[tf.Operation] = set()
        self.has_train_op = False
        self.has_hand_made_gradients = False
        self._aggregation_device = self._device = aggregation_device
        self._merges: set[tf.Operation] = set()

    @contextlib.contextmanager
    def on(self, device: str) -> Iterator[None]:
        before, self._device = self._device, device
        try:
            yield
        finally:
            self._device = before

    def aggregating(self) -> contextlib.AbstractContextManager[None]:
        return self.on(self._aggregation_device)

    def place(self, op: tf.Operation) -> str:
        """A device function. An op inside a function follows its call, which an export can move."""
        return devices.place(op, self._device) if op.graph is self.graph else str(op.device)

    @contextlib.contextmanager
    def merging(self) -> Iterator[None]:
        """Ops built in this context cover the whole batch."""
        with self.aggregating(), tf.name_scope("merge"), graphs.new_ops() as built:
            yield
        self._merges.update(built)

    def local_ops(self) -> set[tf.Operation]:
        """The ops that depend on the lead's own rows, or on noise drawn for them."""
        noise = [op for op in self.graph.get_operations() if _is_noise(op)]
        rows = [tensor.op for tensor in self.shards[0].tensors]
        return graphs.descendants(rows + noise, stop=self._merges.__contains__)

    def other_towers_ops(self) -> set[tf.Operation]:
        """The ops that depend on another tower's rows."""
        return graphs.descendants(tensor.op for tensor in self.shards[1].tensors)

    def merger(self, reduction: str | None) -> LossMerger:
        return LossMerger(
            self.shards, self.local_ops(), graphs.descendants(self._merges), reduction
        )


class Tower(replicas.Replicas):
    """One call of the `model_fn`. Tower 0 leads."""

    def __init__(self, towers: Towers, index: int, device: str) -> None:
        self.towers, self.leads = towers, index == 0
        self._index, self._device = index, device
        # The tower that is built first makes the variables, and so keeps the given seeds.
        self.seed_shift = len(towers.shards) - 1 - index
        self._calls: collections.Counter[str] = collections.Counter()
        self.is_alone = False
        """Whether the lead is in the part that no other tower builds."""

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        towers, scope = self.towers, ""
        with contextlib.ExitStack() as stack:
            if not self.leads:
                name = stack.enter_context(tf.compat.v1.name_scope(f"tower_{self._index}"))
                scope = name.split("/")[-2] + "/"
                stack.enter_context(forgetting_entries(towers.variables.named))
                stack.enter_context(keras_graph.following_the_lead())
            stack.enter_context(towers.on(self._device))
            stack.enter_context(towers.variables.tower(scope, towers.aggregating))
            stack.enter_context(self._own_noise())
            stack.enter_context(replicas.acting_as(self))
            yield

    @contextlib.contextmanager
    def _own_noise(self) -> Iterator[None]:
        """Gives the tower's random ops seeds of their own, even those that have an op seed."""
        graph, shift = self.towers.graph, self.seed_shift
        seed = graph.seed
        if shift:
            graph.seed = random.SystemRandom().getrandbits(30) if seed is None else seed + shift
        try:
            yield
        finally:
            graph.seed = seed

    def exchange(self, what: str, value: Any) -> list[Any] | None:
        """Records a value. The lead gets every tower's, from the same call, in batch order."""
        if tf.compat.v1.get_default_graph() is not self.towers.graph:
            raise ValueError(
                f"replicate_model_fn: a tower's {what} cannot be merged from inside a tf.function, "
                "a loop or a branch. Compute it in the model_fn itself."
            )
        values = [] if self.is_alone else self.towers.records[what, self._calls[what]]
        self._calls[what] += not self.is_alone
        values.insert(0, value)
        if self.leads and len(values) != len(self.towers.shards):
            raise ValueError(
                f"replicate_model_fn: not every tower computes this {what}. The model_fn must do "
                "the same in each call, and a train_op_fn must add no rows' terms to its loss."
            )
        return values if self.leads else None

    def merged_loss(self, loss: tf.Tensor, reduction: str | None, what: str = "loss") -> tf.Tensor:
        """For the lead, the whole batch's loss. Other towers get their own back."""
        if self.is_alone and loss.op not in self.towers.local_ops():
            return loss
        if (losses := self.exchange(what, loss)) is None:
            return loss
        merger = self.towers.merger(reduction)
        with self.towers.merging():
            return merger.merge(losses)

    def reduce(self, numerator: tf.Tensor, denominator: tf.Tensor | None) -> tf.Tensor:
        if (terms := self.exchange("head loss", (numerator, denominator))) is None:
            return super().reduce(numerator, denominator)
        shards = self.towers.shards
        with self.towers.merging():
            numerator, denominator = (
                None if parts[0] is None else tf.add_n([*map(Shard.unless_borrowed, shards, parts)])
                for parts in zip(*terms, strict=True)
            )
            return super().reduce(numerator, denominator)

    def regularization(self, penalty: tf.Tensor) -> tf.Tensor:
        return self.merged_loss(penalty, None, "regularization")

    def merge_reduced_loss(
        self, loss: tf.Tensor, penalty: tf.Tensor | None, reduction: str
    ) -> tf.Tensor:
        return self.merged_loss(loss, read_reduction("replicate_model_fn", reduction))

    def gather(self, sums: Packed) -> Packed | None:
        if (packs := self.exchange("metric", sums)) is None:
            return None
        with self.towers.merging():
            pairs = zip(self.towers.shards, packs, strict=True)
            return concatenate([Packed(p.cells, s.unless_borrowed(p.values)) for s, p in pairs])

    def merge_metric(
        self, variables: Sequence[tf.Variable], updates: Sequence[tf.Operation]
    ) -> list[tf.Operation]:
        if self.is_alone or tf.compat.v1.get_default_graph() is not self.towers.graph:
            return []
        if (by_tower := self.exchange("Keras metric", (variables, updates))) is None:
            return []
        return metric_sums.move_keras_counts(self.towers, by_tower)

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        self.towers.has_train_op = True
        before, self.is_alone = self.is_alone, True
        try:
            with self.towers.aggregating(), self.towers.variables.unshared():
                yield
        finally:
            self.is_alone = before


def _is_noise(op: tf.Operation) -> bool:
    return "Random" in op.type or op.type in ("TruncatedNormal", "Multinomial")
