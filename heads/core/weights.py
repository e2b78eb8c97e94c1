"""Finds a batch's weights, and its mask of sequence steps, among the features."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from estimator_heads.heads.core import tensors
from estimator_heads.heads.core.checks import Checks

SAMPLE_WEIGHT = "estimator_heads/sample_weight"
"""A feature that weights the rows of any head, on top of its weight column."""

STEP_MASK = "estimator_heads/step_mask"
"""A feature whose false rows neither weigh anything nor count towards the batch size."""


def check_column(owner: str, column: Any) -> None:
    is_numeric_column = all(hasattr(column, name) for name in ("key", "normalizer_fn"))
    if not (column is None or isinstance(column, str) or is_numeric_column):
        raise TypeError(
            f"{owner}: weight_column must be a feature's name or a numeric column, got {column!r}."
        )


def feature(owner: str, argument: str, key: str, features: Any) -> tf.Tensor:
    """The feature that one of a head's arguments names."""
    if not isinstance(features, Mapping) or key not in features:
        got = list(features) if isinstance(features, Mapping) else type(features).__name__
        raise ValueError(f"{owner}: features must hold the {argument} {key!r}, got {got}.")
    return tensors.as_tensor(owner, f"the {argument} {key!r}", features[key])


def column_weights(owner: str, column: Any, features: Any) -> tf.Tensor | None:
    """The weight column's values as float32, or `None` without such a column."""
    if column is None:
        return None
    key = column if isinstance(column, str) else column.key
    weights = feature(owner, "weight_column", key, features)
    if not isinstance(column, str) and column.normalizer_fn is not None:
        weights = column.normalizer_fn(weights)
    return tensors.as_floats(owner, f"the weights {key!r}", weights)


def optional_feature(owner: str, key: str, features: Any) -> tf.Tensor | None:
    value = features.get(key) if isinstance(features, Mapping) else None
    return None if value is None else tensors.as_floats(owner, key, value)


def combined(
    factors: Sequence[tf.Tensor | None], logits: tf.Tensor, width: int, checks: Checks
) -> tf.Tensor | None:
    """The product of the weights that were given, checked, as `[rows, width]`."""
    given = [factor for factor in factors if factor is not None]
    if not given:
        return None
    rows = [tensors.aligned("weights", factor, logits, [1, width], checks) for factor in given]
    # From the step mask back: a padded step may hold any weight.
    product = functools.reduce(lambda x, y: tf.math.multiply_no_nan(y, x), reversed(rows))
    valid = (product >= 0) & (product < math.inf)
    checks.require(valid, product, "weights must be finite and not negative")
    return product if product.shape[1] == width else tf.tile(product, [1, width])
