"""The train op of a head."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from estimator_heads import compat, graphs, optimizers
from estimator_heads.compat import keras_layers
from estimator_heads.distribute import replicas
from estimator_heads.keras_graph import layer_updates, without_set_aside
from estimator_heads.type_aliases import Fetch, Optimizers, Variable


class Training(NamedTuple):
    """The arguments of `create_estimator_spec` that say how to train."""

    optimizer: "Optimizers | None"
    trainable_variables: Sequence[Variable] | None
    train_op_fn: Callable[[tf.Tensor], Fetch] | None
    update_ops: Sequence[Fetch] | None


def train_op(
    owner: str, loss: tf.Tensor, training: Training, reported: Sequence[tf.Tensor]
) -> Fetch:
    """One training step, which also computes the `reported` losses and the layers' updates."""
    optimizer, variables, train_op_fn, update_ops = training
    if (optimizer is None) == (train_op_fn is None):
        got = "neither" if optimizer is None else "both"
        raise ValueError(f"{owner}: training needs one of optimizer and train_op_fn, got {got}.")
    if tf.executing_eagerly():
        raise RuntimeError(
            f"{owner}: a train op needs a graph. Outside a model_fn, differentiate head.loss(...)."
        )
    copy = replicas.current()
    if not copy.leads:
        return tf.no_op()
    ops = tf.compat.v1.get_default_graph().get_operations()
    updates = [*layer_updates(ops, loss), *without_set_aside(update_ops)]
    with copy.training():
        if train_op_fn is None:
            step = _minimize(owner, loss, optimizer, variables, copy)
        else:
            with graphs.new_ops() as built:
                step = train_op_fn(loss)
            if step is None:
                raise ValueError(f"{owner}: train_op_fn must return an op, got None.")
            if isinstance(copy, replicas.TpuShards):
                _check_shards_are_averaged(owner, built, copy.count)
        return tf.group(step, *updates, *reported)


def _minimize(
    owner: str,
    loss: tf.Tensor,
    optimizer: Any,
    variables: Sequence[Any] | None,
    copy: replicas.Replicas,
) -> tf.Operation:
    optimizer = _without_cross_shard(owner, optimizers.instance(optimizer))
    driver = optimizers.driver_for(owner, optimizer)
    if variables is None:
        variables = keras_layers.trainable_variables()
    pairs = driver.gradients(loss, tf.nest.flatten(variables)) if variables else []
    pairs = [(gradient, variable) for gradient, variable in pairs if gradient is not None]
    if not pairs:
        names = [variable.name for variable in tf.nest.flatten(variables)]
        raise ValueError(f"{owner}: the loss depends on none of the trainable_variables {names}.")
    gradients, variables = zip(*pairs, strict=True)
    synced = list(zip(copy.sync(gradients), variables, strict=True))
    step = tf.compat.v1.train.get_or_create_global_step()
    # The loss that is reported is that from before the update, and its input checks come first.
    with tf.control_dependencies([loss]), graphs.new_ops() as built:
        update = driver.apply(synced, step)
    if any(op.type == "CrossReplicaSum" for op in built):
        raise ValueError(
            f"{owner}: optimizer must not hide a CrossShardOptimizer inside another wrapper, got "
            f"{optimizer!r}. Leave it out: the head syncs the gradients."
        )
    return update


def _without_cross_shard(owner: str, optimizer: Any) -> Any:
    """The head syncs gradients itself, in the one way that is right under every reduction."""
    if not isinstance(optimizer, tf.compat.v1.tpu.CrossShardOptimizer):
        return optimizer
    inner, groups = compat.cross_shard_parts(optimizer)
    if groups is not None:
        raise ValueError(
            f"{owner}: the loss covers all shards, so the optimizer's group_assignment must be "
            f"None, got {groups}."
        )
    return _without_cross_shard(owner, inner)


def _check_shards_are_averaged(owner: str, built: Sequence[tf.Operation], count: int) -> None:
    def divides_by_count(op: tf.Operation) -> bool:
        expected = {"Mul": 1 / count, "RealDiv": count}.get(op.type)
        values = [tf.get_static_value(tensor) for tensor in op.inputs] if expected else []
        scalars = [value for value in values if value is not None and value.ndim == 0]
        return any(math.isclose(value, expected or 0, rel_tol=1e-6) for value in scalars)

    # Differentiating the loss adds sums across shards too, under gradient names.
    synced = any(op.type == "CrossReplicaSum" and "_grad" not in op.name for op in built)
    if not (synced and any(map(divides_by_count, built))):
        raise ValueError(
            f"{owner}: on a TPU, train_op_fn gets the whole batch's loss and must average its "
            "gradients over the shards. Use CrossShardOptimizer with its default reduction, or "
            "pass optimizer= instead."
        )
