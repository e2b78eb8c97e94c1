"""Lets the runner choose what a `model_fn` differentiates when it asks for a loss's gradients.

A Keras optimizer gets gradients and never sees the loss, so this cannot be left to the optimizer.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator

import tensorflow as tf

from estimator_heads import compat, graphs
from estimator_heads.compat import keras_compat
from estimator_heads.compat.patching import Function, holding, patch

Substitute = Callable[[tf.Tensor], tf.Tensor]


@dataclasses.dataclass
class _Substitution:
    substitute: Substitute
    gradients: list[tf.Operation] = dataclasses.field(default_factory=list)


_current = contextvars.ContextVar[_Substitution | None]("substitution", default=None)


@contextlib.contextmanager
def substituting_losses(substitute: Substitute) -> Iterator[list[tf.Operation]]:
    """In this thread and block, the gradients of a loss are those of `substitute(loss)`.

    Yields a list that collects the ops of those gradients.
    """
    _patch_tensorflow()
    with holding(_current, substitution := _Substitution(substitute)):
        yield substitution.gradients


def _differentiate(
    gradients_of: Function,
    target: object,
    sources: object,
    recording: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> object:
    """`gradients_of(target)`, or of its substitute if `sources` include weights."""
    substitution = _current.get()
    if (
        not substitution
        or tf.inside_function()
        or not any(map(_is_a_weight, tf.nest.flatten(sources)))
    ):
        return gradients_of(target)
    with recording():
        target = tf.nest.map_structure(
            lambda x: substitution.substitute(x) if tf.is_symbolic_tensor(x) else x, target
        )
    with holding(_current, None):  # A custom gradient may differentiate by itself.
        gradients = gradients_of(target)
    substitution.gradients += graphs.ops_of(gradients)
    return gradients


def _is_a_weight(source: tf.Tensor | tf.Variable) -> bool:
    if tf.is_symbolic_tensor(source):
        return source.op.type in graphs.VARIABLES
    return isinstance(keras_compat.tf_variable(source), tf.Variable)


def _graph_gradients(
    original: Function, ys: object, xs: object, /, *args: object, **kwargs: object
) -> object:
    return _differentiate(lambda target: original(target, xs, *args, **kwargs), ys, xs)


def _tape_gradient(
    original: Function,
    tape: tf.GradientTape,
    /,
    target: object,
    sources: object,
    *args: object,
    **kwargs: object,
) -> object:
    def gradients_of(target: object) -> object:
        return original(tape, target, sources, *args, **kwargs)

    return _differentiate(gradients_of, target, sources, lambda: compat.recording_on(tape))


@functools.cache
def _patch_tensorflow() -> None:
    patch(*compat.graph_gradients_function(), _graph_gradients)
    patch(tf.GradientTape, "gradient", _tape_gradient)
