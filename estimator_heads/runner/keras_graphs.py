"""Makes Keras layers and optimizers do in a graph what they do eagerly."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from estimator_heads import graphs, optimizers
from estimator_heads.compat import keras_compat
from estimator_heads.keras_graph import layer_updates, seed_updates
from estimator_heads.runner import strategies
from estimator_heads.specs.estimator_spec import EstimatorSpec


@contextlib.contextmanager
def driven_optimizers() -> Iterator[list[tf.Operation]]:
    """Has a Keras optimizer's `apply_gradients` return an op that trains. Lists those ops."""
    graph, steps = tf.compat.v1.get_default_graph(), []

    def apply(optimizer: Any, pairs: Any) -> tf.Operation:
        pairs = [(gradient, variable) for gradient, variable in pairs if gradient is not None]
        if not pairs:
            raise ValueError(
                "apply_gradients needs a gradient, got only None. In a graph, differentiate with "
                "respect to tf.compat.v1.trainable_variables(), or use a GradientTape."
            )
        step = optimizers.driver_for("model_fn", optimizer).apply(strategies.scalable(pairs), None)
        if step.graph is graph:
            steps.append(step)
        return step

    with keras_compat.rerouted_keras_optimizers(apply):
        yield steps


def completed(spec: EstimatorSpec, optimizer_steps: list[tf.Operation]) -> EstimatorSpec:
    """The spec with a train op that includes what Keras leaves dangling in a graph."""
    train_op = spec.train_op if isinstance(spec.train_op, tf.Operation) else spec.train_op.op
    running = graphs.ancestors([train_op, *_held_by(spec.training_hooks)])
    written = {variable for op in running for variable in graphs.written_variables(op)}
    missing = [] if running.intersection(optimizer_steps) else list(optimizer_steps)
    if keras_compat.KERAS_3:
        # What is in UPDATE_OPS is the program's to run, as it always was.
        collected = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.UPDATE_OPS)
        ops = set(train_op.graph.get_operations()) - {getattr(x, "op", x) for x in collected}
        pending = [op for op in ops if written.isdisjoint(graphs.written_variables(op))]
        missing += layer_updates(sorted(pending, key=lambda op: op.name), spec.loss)
    step = tf.compat.v1.train.get_global_step()
    parts = tf.distribute.get_strategy().experimental_local_results(step)
    if optimizer_steps and parts[0].op not in written:
        with tf.control_dependencies([train_op, *missing]):
            missing = [step.assign_add(1)]
    return spec._replace(train_op=tf.group(train_op, missing)) if missing else spec


def _held_by(hooks: Any) -> list[tf.Operation]:
    """The ops among the hooks' attributes. As in a GAN, a hook may run an optimizer's step."""
    values = [value for hook in hooks for value in vars(hook).values()]
    held = [x for value in values for x in (value if isinstance(value, list | tuple) else [value])]
    return [x for x in held if isinstance(x, tf.Operation)]


def distinct_seeds() -> contextlib.AbstractContextManager[None]:
    """Gives each call of one Keras 3 dropout layer a mask of its own, though all read one state."""
    calls: collections.Counter[Any] = collections.Counter()

    def shift(generator: Any) -> int:
        calls[generator] += 1
        return (calls[generator] - 1) << 16  # Clear of the towers' shifts.

    return keras_compat.shifted_keras_seeds(shift)


def with_advancing_seeds(spec: EstimatorSpec) -> EstimatorSpec:
    """The eval or predict spec, with a hook that gives dropout a new mask for each batch."""
    if not _seeds():
        return spec
    outputs = tf.nest.flatten([spec.loss, spec.predictions], expand_composites=True)
    with tf.control_dependencies([tensor for tensor in outputs if tf.is_symbolic_tensor(tensor)]):
        done = tf.constant(0)
    hook = _Run(seed_updates(done.graph.get_operations(), done))
    return spec._replace(
        evaluation_hooks=[*spec.evaluation_hooks, hook],
        prediction_hooks=[*spec.prediction_hooks, hook],
    )


class _Run(tf.compat.v1.train.SessionRunHook):  # type: ignore[misc]
    def __init__(self, ops: list[Any]) -> None:
        self._ops = ops

    def before_run(self, run_context: Any) -> Any:
        return tf.compat.v1.train.SessionRunArgs(self._ops)


def _seeds() -> list[tf.Variable]:
    return [v for v in tf.compat.v1.global_variables() if "seed_generator_state" in v.name]


def initialize_unsaved_seeds(checkpoint: str) -> None:
    """Lets Keras 3's dropout start from a checkpoint that has no state for it, as Keras 2's."""
    seeds = _seeds()
    saved = dict(tf.train.list_variables(checkpoint)) if seeds else {}
    for variable in seeds:
        if variable.name.split(":")[0] not in saved:
            graphs.make_local(variable, saved=False)
