"""Keeps state that has become NaN or infinite from replacing a good checkpoint."""

from collections.abc import Mapping

import tensorflow as tf


def count_non_finite(variables: Mapping[str, tf.Variable]) -> dict[str, tf.Tensor]:
    """How many entries of each float variable are NaN or infinite."""
    counts = {}
    for name, variable in variables.items():
        if variable.dtype.is_floating:
            with tf.device(variable.device):
                counts[name] = tf.math.count_nonzero(~tf.math.is_finite(variable))
    return counts


def diverged(counts: Mapping[str, int], at_the_start: Mapping[str, int]) -> list[str]:
    """The variables that have gained such entries. A mask may hold -inf from the start."""
    return [name for name, count in counts.items() if count > at_the_start.get(name, 0)]
