"""L1 and L2 penalties for `regularization_losses`."""

import math
import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from estimator_heads import validation


def l1_l2_penalty(
    variables: Sequence[Any] | None = None,
    *,
    l1: float = 0.0,
    l2: float = 0.0,
    exclude: Sequence[str] = (),
) -> tf.Tensor:
    """The float32 scalar `l1 * sum(|w|) + l2 * sum(w ** 2)`, as Keras's regularizers define it.

    Args:
        variables: Defaults to the trainable variables of the graph being built.
        exclude: Regular expressions; a variable is skipped if one occurs in its name.

    Example:
        `regularization_losses=[l1_l2_penalty(l2=1e-4, exclude=["bias", "batch_norm"])]`
    """
    owner = "l1_l2_penalty"
    l1, l2 = (
        validation.number(
            owner, name, value, "finite and not negative", lambda x: 0 <= x < math.inf
        )
        for name, value in (("l1", l1), ("l2", l2))
    )
    patterns = validation.words(owner, "exclude", exclude)
    variables = tf.compat.v1.trainable_variables() if variables is None else list(variables)
    if not variables:
        raise ValueError(f"{owner}: found no variables. Build the model first, or pass them.")
    terms = [tf.constant(0.0)]
    for variable in variables:
        name = getattr(variable, "path", variable.name)  # In Keras 3, `name` omits the layer.
        if not any(re.search(pattern, name) for pattern in patterns):
            values = tf.cast(variable, tf.float32)
            terms += [l1 * tf.reduce_sum(tf.abs(values))] if l1 else []
            terms += [l2 * tf.reduce_sum(tf.square(values))] if l2 else []
    return tf.add_n(terms)
