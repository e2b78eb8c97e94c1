"""The optimizer of a replicated `model_fn` that builds its own train op."""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from estimator_heads import keras_graph, optimizers, validation
from estimator_heads.compat import graph_internals, keras_compat, keras_optimizers
from estimator_heads.distribute import replicas
from estimator_heads.replicated.split import Shard
from estimator_heads.replicated.tower import Tower, Towers
from estimator_heads.specs.modes import Reduction
from estimator_heads.type_aliases import Gradient, GradientPairs, Optimizers, Variable

_HAND_MADE_ADVICE = (
    "Get the gradients from TowerOptimizer.compute_gradients(loss), which gives the whole batch's."
)


class TowerOptimizer(tf.compat.v1.train.Optimizer):  # type: ignore[misc]
    """Makes an optimizer take one step on the whole batch under `replicate_model_fn`.

    `compute_gradients` gives the whole batch's gradients, so clipping sees those wherever it is
    done. Outside towers this is the optimizer that it wraps.

    Args:
        optimizer_or_optimizer_fn: Whatever a head takes as `optimizer`: a v1 or Keras optimizer,
            a function that makes one, or a dict of those by patterns of variable names.

    Example:
        `train_op = TowerOptimizer(AdamOptimizer()).minimize(loss, global_step)`
    """

    def __init__(self, optimizer_or_optimizer_fn: Optimizers) -> None:
        super().__init__(use_locking=False, name="TowerOptimizer")
        self._given = optimizer_or_optimizer_fn
        self._graph: tf.Graph | None = None

    @property
    def _adapter(self) -> optimizers.Adapter:
        if self._graph is not tf.compat.v1.get_default_graph():
            with _leading():
                self._graph_adapter = keras_graph.shared_adapter("TowerOptimizer", self._given)
            self._graph = tf.compat.v1.get_default_graph()
        return self._graph_adapter

    def compute_gradients(
        self,
        loss: tf.Tensor | Callable[[], tf.Tensor],
        var_list: Sequence[Variable] | None = None,
        gate_gradients: int | None = None,
        aggregation_method: int | None = None,
        colocate_gradients_with_ops: bool = True,
        grad_loss: tf.Tensor | None = None,
    ) -> GradientPairs:
        """The gradients of the whole batch's loss.

        Args:
            loss: This tower's loss, or a function that computes it.
            var_list: Defaults to the graph's trainable variables, less those of frozen layers.
            gate_gradients: Passed on to a v1 optimizer.
            aggregation_method: Passed on to a v1 optimizer.
            colocate_gradients_with_ops: Ignored. Each tower's backward pass runs on its device.
            grad_loss: A factor of the loss.

        Returns:
            A `(gradient, variable)` pair for each variable, with `None` where it has no gradient.
        """
        loss = tf.convert_to_tensor(loss() if callable(loss) else loss)
        variables, tower = keras_graph.trainable_variables(var_list, loss), replicas.current()
        if var_list is None:  # A v1 optimizer's callers expect TensorFlow's own variables.
            variables = [keras_compat.tf_variable(variable) for variable in variables]
        if isinstance(tower, Tower):
            loss = tower.merged_loss(loss, tower.towers.reduction, "optimizer's loss")
            if not tower.leads:  # Nothing that is built from these is ever run.
                return [(tf.zeros_like(keras_compat.tf_variable(v)), v) for v in variables]
        how = optimizers.Backpropagation(None, grad_loss, gate_gradients, aggregation_method)
        with _leading():
            pairs = self._adapter.gradients(loss, variables, how)
            gradients, variables = [each for each, _ in pairs], [each for _, each in pairs]
            synced = tower.sync(gradients) if isinstance(tower, Tower) else gradients
            return list(zip(synced, variables, strict=True))

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Gradient | None, Variable]],
        global_step: tf.Variable | None = None,
        name: str | None = None,
    ) -> tf.Operation:
        """Takes one step for all towers.

        Args:
            grads_and_vars: From `compute_gradients`, changed in any way, or from `tf.gradients`,
                unchanged.
            global_step: A variable to add one to.
            name: The name of the op.

        Returns:
            The op that trains.
        """
        pairs = [
            (gradient, variable) for gradient, variable in grads_and_vars if gradient is not None
        ]
        if not pairs:
            raise ValueError("TowerOptimizer: the loss depends on none of the variables.")
        tower = replicas.current()
        if isinstance(tower, Tower):
            pairs = _whole_batch(tower, pairs)
            if not tower.leads:
                return tf.no_op(name)
        with _leading():
            update = keras_graph.optimizer_step(self._adapter, pairs, global_step)
            return tf.group(update, name=name)

    def get_name(self) -> str:
        return str(self._adapter.optimizer.get_name())

    def get_slot(self, var: tf.Variable, name: str) -> tf.Variable | None:
        return self._adapter.optimizer.get_slot(var, name)

    def get_slot_names(self) -> list[str]:
        return list(self._adapter.optimizer.get_slot_names())

    def variables(self) -> list[Variable]:
        return keras_optimizers.listed_variables(self._adapter.optimizer)


def _leading() -> contextlib.AbstractContextManager[object]:
    tower = replicas.current()
    return (
        tower.training() if isinstance(tower, Tower) and tower.leads else contextlib.nullcontext()
    )


def _whole_batch(
    tower: Tower, pairs: list[tuple[Gradient, Variable]]
) -> list[tuple[Gradient, Variable]]:
    """Merges gradients that came from `tf.gradients`; `compute_gradients` has merged its own."""
    towers = tower.towers
    by_tower = None if tower.is_alone else tower.exchange("optimizer step", pairs)
    if not tower.leads:
        return pairs
    own_rows_only = towers.ops_of_the_lead_alone()
    if not any(gradient.op in own_rows_only for gradient, _ in pairs):
        return pairs
    for gradient, variable in pairs:
        if by_tower is None or not re.search(r"(^|/)gradient(s|_tape)(_\d+)?/", gradient.op.name):
            raise ValueError(
                f"TowerOptimizer: the gradient of {variable.name!r} was clipped or changed within "
                f"one tower, which one device would not do. {_HAND_MADE_ADVICE}"
            )
    # Whether the loss is a sum or a mean shows only in the spec, which sets this flag.
    with towers.merging():
        towers.hand_made_gradient_weights.append(is_a_sum := tf.identity(False))
        gradients = zip(*([gradient for gradient, _ in own] for own in by_tower or ()), strict=True)
        merged = tower.sync([_combined(towers.shards, parts, is_a_sum) for parts in gradients])
    return [(gradient, variable) for gradient, (_, variable) in zip(merged, pairs, strict=True)]


def _combined(
    shards: Sequence[Shard], gradients: Sequence[Gradient], is_a_sum: tf.Tensor
) -> Gradient:
    """The sum of the towers' gradients, or their mean weighted by rows. Sparse ones stay sparse."""
    is_sparse = all(isinstance(gradient, tf.IndexedSlices) for gradient in gradients)
    parts = []
    for shard, gradient in zip(shards, gradients, strict=True):
        values = gradient.values if is_sparse else tf.convert_to_tensor(gradient)
        weight = tf.cast(tf.where(is_a_sum, 1.0, shard.fraction), values.dtype)
        parts.append(shard.unless_borrowed(values * weight))
    if not is_sparse:
        return tf.add_n(parts)
    indices = tf.concat([gradient.indices for gradient in gradients], 0)
    return tf.IndexedSlices(tf.concat(parts, 0), indices, gradients[0].dense_shape)


def settle_hand_made_gradients(towers: Towers, kinds: set[str]) -> None:
    """Combines what came from `tf.gradients` as the loss's terms demand, if any way will do."""
    is_a_sum = towers.reduction == Reduction.SUM or kinds == {"sum"}
    if not towers.hand_made_gradient_weights:
        return
    if "weighted" in kinds or (is_a_sum and "penalty" in kinds):
        raise ValueError(
            "TowerOptimizer: with weights or regularization in the loss, the towers' own "
            f"gradients do not add up to one device's. {_HAND_MADE_ADVICE}"
        )
    if not kinds <= ({"sum"} if is_a_sum else {"mean", "penalty"}):
        validation.warn(
            "TowerOptimizer: the loss is no plain sum or mean of rows, so the towers' own "
            f"gradients may not add up to one device's. {_HAND_MADE_ADVICE}"
        )
    for flag in towers.hand_made_gradient_weights:
        graph_internals.rewire(flag.op, 0, tf.constant(is_a_sum))
