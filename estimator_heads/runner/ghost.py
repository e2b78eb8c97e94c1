"""Builds a replicated `model_fn` once more, as one device would for the whole batch.

This ghost is never run. Its losses tell which constants of a replica's stand for the batch size or
the replica count.
"""

import concurrent.futures
import contextvars
import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from estimator_heads import compat, keras_graph
from estimator_heads.compat.patching import Function, patch
from estimator_heads.distribute import differentiation
from estimator_heads.distribute.replicas import Replicas, acting_as
from estimator_heads.runner import inputs
from estimator_heads.specs.estimator_spec import EstimatorSpec
from estimator_heads.specs.modes import ModeKeys
from estimator_heads.type_aliases import Features, Labels

_T = TypeVar("_T")
_is_building = contextvars.ContextVar("is_building", default=False)


class _Alone(Replicas):
    """One device, on which a head's loss ends in the same op as on a replica."""

    def reduce(self, numerator: tf.Tensor, denominator: tf.Tensor | None) -> tf.Tensor:
        return tf.identity(super().reduce(numerator, denominator))


class GhostLosses(NamedTuple):
    """Where the ghost has no loss, an error stands for it and says why."""

    differentiated: list[tf.Tensor]
    reported: tf.Tensor | Exception

    def in_order(self) -> Iterator[tf.Tensor | Exception]:
        """One for each loss that a replica differentiates."""
        failed = isinstance(self.reported, Exception)
        missing = self.reported if failed else LookupError("it differentiates fewer losses")
        return itertools.chain(self.differentiated, itertools.repeat(missing))


def losses_for_the_whole_batch(
    spec_fn: Callable[[Features, Labels], EstimatorSpec], batch_spec: object, replicas: int
) -> GhostLosses:
    """Builds the ghost on all the `replicas`' rows, from the type spec of one's batch."""
    losses = []

    def record(loss: tf.Tensor) -> tf.Tensor:
        losses.append(loss)
        return loss

    def build() -> tf.Tensor:
        specs = tf.nest.map_structure(lambda spec: _for_all(replicas, spec), batch_spec)
        batch = tf.experimental.Optional.empty(specs).get_value()
        with differentiation.substituting_losses(record), acting_as(_Alone()):
            return spec_fn(*inputs.features_and_labels(batch)).loss

    loss = built_apart(build, ModeKeys.TRAIN)
    return GhostLosses([] if isinstance(loss, Exception) else losses, loss)


def built_apart(build: Callable[[], _T], mode: str) -> _T | Exception:
    """Builds a model in a graph and a thread of its own, where it leaves no trace.

    Returns:
        What `build` returns, or else what it raises. A model may refuse a batch size in any way.
    """
    _patch_tensorflow()
    seed = tf.compat.v1.get_default_graph().seed

    def build_in_a_new_graph() -> _T:
        _is_building.set(True)
        with tf.Graph().as_default(), keras_graph.building_a_model(mode):
            tf.compat.v1.set_random_seed(seed)
            tf.compat.v1.train.create_global_step()
            return build()

    # The real build must draw the same numbers, and Keras keeps its settings for each thread.
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        built = thread.submit(build_in_a_new_graph)
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    error = built.exception()
    return error if isinstance(error, Exception) else built.result()


def _for_all(replicas: int, spec: tf.TypeSpec) -> tf.TypeSpec:
    """The spec of all the replicas' rows, from that of one's."""
    shape = getattr(spec, "shape", None)
    if not shape or not shape.rank or shape[0] is None:
        return spec
    shape = [shape[0] * replicas, *shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)


def _replica_count(original: Function, strategy: tf.distribute.Strategy) -> int:
    """A program may ask the strategy that it made, and not the current one."""
    return 1 if _is_building.get() else int(original(strategy))


@functools.cache
def _patch_tensorflow() -> None:
    patch(compat.strategy_base_class(), "num_replicas_in_sync", _replica_count)
