"""Lets the runner choose what a `model_fn` differentiates when it asks for a loss's gradients.

A Keras optimizer gets gradients and never sees the loss, so this cannot be left to the optimizer.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import tensorflow as tf

from estimator_heads import compat, graphs
from estimator_heads.compat import keras_compat
from estimator_heads.compat.patching import Function, patch

Substitute = Callable[[tf.Tensor], tf.Tensor]

_substitute: contextvars.ContextVar[Substitute | None] = contextvars.ContextVar(
    "substitute", default=None
)


@contextlib.contextmanager
def substituting_losses(substitute: Substitute | None) -> Iterator[None]:
    """In this thread and block, the gradients of a loss are those of `substitute(loss)`."""
    token = _substitute.set(substitute)
    try:
        yield
    finally:
        _substitute.reset(token)


def _to_differentiate(target: object, sources: object) -> object:
    """The substitute of `target`, if that is one scalar and `sources` are weights."""
    substitute, leaves = _substitute.get(), tf.nest.flatten(target)
    if substitute is None or len(leaves) != 1 or tf.inside_function():
        return target
    is_a_loss = tf.is_symbolic_tensor(leaves[0]) and leaves[0].shape.rank == 0
    if not (is_a_loss and all(map(_is_a_weight, tf.nest.flatten(sources)))):
        return target
    return tf.nest.pack_sequence_as(target, [substitute(leaves[0])])


def _is_a_weight(source: tf.Tensor | tf.Variable) -> bool:
    if tf.is_symbolic_tensor(source):
        return source.op.type in graphs.VARIABLES
    return isinstance(keras_compat.tf_variable(source), tf.Variable)


def _graph_gradients(
    original: Function, ys: object, xs: object, /, *args: object, **kwargs: object
) -> object:
    if _substitute.get() is None:
        return original(ys, xs, *args, **kwargs)
    ys = _to_differentiate(ys, xs)
    with substituting_losses(None):  # A custom gradient may differentiate by itself.
        return original(ys, xs, *args, **kwargs)


def _tape_gradient(
    original: Function,
    tape: tf.GradientTape,
    /,
    target: object,
    sources: object,
    *args: object,
    **kwargs: object,
) -> object:
    if _substitute.get() is None:
        return original(tape, target, sources, *args, **kwargs)
    with compat.recording_on(tape):
        target = _to_differentiate(target, sources)
    with substituting_losses(None):
        return original(tape, target, sources, *args, **kwargs)


patch(*compat.graph_gradients_function(), _graph_gradients)
patch(tf.GradientTape, "gradient", _tape_gradient)
