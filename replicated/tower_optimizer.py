"""The optimizer of a replicated `model_fn` that builds its own train op."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from estimator_heads import optimizers
from estimator_heads.compat import keras_compat
from estimator_heads.distribute import replicas
from estimator_heads.replicated.tower import Tower
from estimator_heads.specs.modes import Reduction

HAND_MADE_ADVICE = (
    "Get the gradients from TowerOptimizer.compute_gradients(loss), which gives the whole batch's."
)


class TowerOptimizer(tf.compat.v1.train.Optimizer):  # type: ignore[misc]
    """Makes an optimizer take one step on the whole batch under `replicate_model_fn`.

    `compute_gradients` gives the whole batch's gradients, so clipping sees those wherever it is
    done. Outside towers this is the optimizer that it wraps.

    Args:
        optimizer_or_optimizer_fn: A v1 or Keras optimizer, or a function that makes one.

    Example:
        `train_op = TowerOptimizer(AdamOptimizer()).minimize(loss, global_step)`
    """

    def __init__(self, optimizer_or_optimizer_fn: Any) -> None:
        super().__init__(use_locking=False, name="TowerOptimizer")
        self._given = optimizer_or_optimizer_fn
        self._graph: Any = None

    @property
    def _driver(self) -> optimizers.Driver:
        if self._graph is not tf.compat.v1.get_default_graph():
            with _leading():
                optimizer = optimizers.instance(self._given)
                self._graph_driver = optimizers.driver_for("TowerOptimizer", optimizer)
            self._graph = tf.compat.v1.get_default_graph()
        return self._graph_driver

    def compute_gradients(
        self, loss: Any, var_list: Sequence[Any] | None = None, *args: Any, **options: Any
    ) -> optimizers.Pairs:
        loss = tf.convert_to_tensor(loss() if callable(loss) else loss)
        if var_list is None:
            var_list = tf.compat.v1.trainable_variables()
        variables, tower = tf.nest.flatten(var_list), replicas.current()
        if isinstance(tower, Tower):
            loss = tower.merged_loss(loss, tower.towers.reduction, "optimizer's loss")
            if not tower.leads:  # Nothing that is built from these is ever run.
                return [(tf.zeros_like(keras_compat.tf_variable(v)), v) for v in variables]
        names = ("gate_gradients", "aggregation_method", "colocate_gradients_with_ops", "grad_loss")
        options |= dict(zip(names, args, strict=False))
        with _leading():
            return self._driver.gradients(loss, variables, **options)

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        global_step: tf.Variable | None = None,
        name: str | None = None,
    ) -> tf.Operation:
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
            return tf.group(self._driver.apply(pairs, global_step), name=name)

    def get_name(self) -> Any:
        return self._driver.optimizer.get_name()

    def get_slot(self, var: tf.Variable, name: str) -> Any:
        return self._driver.optimizer.get_slot(var, name)

    def get_slot_names(self) -> Any:
        return self._driver.optimizer.get_slot_names()

    def variables(self) -> Any:
        variables = self._driver.optimizer.variables
        return variables() if callable(variables) else variables


def _leading() -> contextlib.AbstractContextManager[Any]:
    tower = replicas.current()
    return (
        tower.training() if isinstance(tower, Tower) and tower.leads else contextlib.nullcontext()
    )


def _whole_batch(tower: Tower, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Merges gradients that came from `tf.gradients`; `compute_gradients` has merged its own."""
    towers = tower.towers
    by_tower = None if tower.is_alone else tower.exchange("optimizer step", pairs)
    if not tower.leads:
        return pairs
    own_rows_only = towers.local_ops() - towers.other_towers_ops()
    if not any(gradient.op in own_rows_only for gradient, _ in pairs):
        return pairs
    for gradient, variable in pairs:
        if by_tower is None or not re.search(r"(^|/)gradient(s|_tape)(_\d+)?/", gradient.op.name):
            raise ValueError(
                f"TowerOptimizer: the gradient of {variable.name!r} was clipped or changed within "
                f"one tower, which one device would not do. {HAND_MADE_ADVICE}"
            )
    towers.has_hand_made_gradients = True
    merger, add = towers.merger(towers.reduction), towers.reduction == Reduction.SUM
    with towers.merging():
        gradients = zip(*([gradient for gradient, _ in own] for own in by_tower or ()), strict=True)
        merged = [merger.weighted(parts, add) for parts in gradients]
    return [(gradient, variable) for gradient, (_, variable) in zip(merged, pairs, strict=True)]
