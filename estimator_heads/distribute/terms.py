"""Takes a loss apart into the terms that it adds up, and says which of those are means."""

from collections.abc import Callable, Iterator

import tensorflow as tf

from estimator_heads.compat import graph_internals

ADDS = {"Add", "AddN", "AddV2", "Cast", "Identity", "Neg", "Sub"}

Through = Callable[[tf.Operation], list[tf.Tensor] | None]
"""For an op that is no term by itself, the operands in which to look for terms. Else `None`."""


def terms(loss: tf.Tensor, through: Through = lambda op: None) -> Iterator[tf.Tensor]:
    """What a loss adds up. `through` may also lead through an op such as a product."""
    if (operands := through(loss.op)) is None and loss.op.type not in ADDS:
        yield loss
        return
    for operand in loss.op.inputs if operands is None else operands:
        yield from terms(operand, through)


def adds_a_mean(loss: tf.Tensor) -> bool:
    """Whether a `reduce_mean` is among the terms. A product may be the program's own scaling."""
    return any(map(_is_a_mean, terms(loss)))


def _is_a_mean(term: tf.Tensor) -> bool:
    op = term.op
    bodies = () if op.type.endswith("While") else graph_internals.called_graphs(op)
    return op.type == "Mean" or any(adds_a_mean(body.outputs[term.value_index]) for body in bodies)
