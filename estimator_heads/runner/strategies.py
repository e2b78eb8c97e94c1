"""Builds a training step under a `tf.distribute` strategy, and keeps its workers in step."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from estimator_heads import compat
from estimator_heads.runner import inputs
from estimator_heads.specs.estimator_spec import EstimatorSpec

_LOCAL = ("MirroredExtended", "OneDeviceExtended")
_MULTI_WORKER = "CollectiveAllReduceExtended"


def check(strategy: Any, workers: int, parameter_servers: int) -> None:
    # By the name of `extended`, which the v1, v2 and experimental spellings of a strategy share.
    kind = type(getattr(strategy, "extended", None)).__name__
    if kind not in (*_LOCAL, _MULTI_WORKER):
        raise ValueError(
            "RunConfig: train_distribute must be a MirroredStrategy, MultiWorkerMirroredStrategy "
            f"or OneDeviceStrategy, got {strategy!r}. Parameter servers need only TF_CONFIG, and "
            "TPUStrategy works with eh.training."
        )
    if parameter_servers or (workers > 1 and kind in _LOCAL):
        raise ValueError(
            "RunConfig: train_distribute in a cluster must be a MultiWorkerMirroredStrategy with "
            f"no ps job, got {strategy!r} with {workers} workers and {parameter_servers} ps."
        )


def replicated_spec(
    strategy: tf.distribute.Strategy,
    dataset_fn: Callable[[tf.distribute.InputContext], Any],
    spec_fn: Callable[[Any, Any], EstimatorSpec],
) -> tuple[EstimatorSpec, list[Any]]:
    """One spec that trains every replica on a batch of its own, and the input's hooks."""

    def dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
        if not isinstance(result := dataset_fn(context), tf.data.Dataset):
            raise ValueError(
                f"With train_distribute, input_fn must give a Dataset, got {result!r}."
            )
        return result

    iterator = strategy.make_input_fn_iterator(dataset)
    specs = []

    def replica(batch: Any) -> tuple[Any, Any]:
        specs.append(spec_fn(*inputs.features_and_labels(batch)))
        return specs[-1].loss, specs[-1].train_op

    with compat.scaling_mean_losses(strategy):
        losses, train_ops = strategy.extended.call_for_each_replica(replica, (iterator.get_next(),))
    first, is_mean = specs[0], compat.optimizer_scaled_the_loss()
    if not is_mean and first.loss.op.type == "Mean" and strategy.num_replicas_in_sync > 1:
        tf.get_logger().warning(
            "The loss is each replica's mean, and a Keras optimizer adds the replicas' gradients "
            "up. Use a head, or tf.nn.compute_average_loss."
        )
    loss = strategy.reduce("mean" if is_mean else "sum", losses, axis=None)
    train_op = tf.group(strategy.experimental_local_results(train_ops))
    return first._replace(loss=loss, train_op=train_op), [inputs.StartIterator(iterator)]


class Vote:
    """Says whether any synchronous worker says yes. All of them must ask at the same point."""

    def __init__(self) -> None:
        strategy = tf.distribute.get_strategy()
        self._yes, self._count = tf.compat.v1.placeholder(tf.float32, []), None
        replicas = strategy.num_replicas_in_sync
        if replicas > 1 and replicas > len(strategy.extended.worker_devices):
            votes = strategy.extended.call_for_each_replica(tf.identity, (self._yes,))
            self._count = strategy.reduce("sum", votes, axis=None)

    def __call__(self, session: tf.compat.v1.Session, yes: bool) -> bool:
        return yes if self._count is None else bool(session.run(self._count, {self._yes: yes}))


class StopTogether(tf.compat.v1.train.SessionRunHook):  # type: ignore[misc]
    """Stops every synchronous worker when a hook stops one, for which they would wait forever."""

    def begin(self) -> None:
        self._anyone = Vote()

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._anyone(run_context.session, run_context.stop_requested):
            run_context.request_stop()
