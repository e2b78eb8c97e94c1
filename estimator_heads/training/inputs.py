"""Divides a batch between the body and the head."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from estimator_heads.heads.core.base import Features, Head
from estimator_heads.heads.core.weights import SAMPLE_WEIGHT
from estimator_heads.heads.multi_head import MultiHead
from estimator_heads.heads.sequential import SequentialHeadWrapper


def for_body(body: Any, head: Head, features: Any, dtype: str) -> Any:
    """The features that the body takes, with floats as `dtype`."""

    def cast(value: Any) -> Any:
        return tf.cast(value, dtype) if tf.is_tensor(value) and value.dtype.is_floating else value

    if isinstance(features, Mapping):
        features = _chosen(body, head, features)
    return tf.nest.map_structure(cast, features)


def for_head(features: Any, labels: Any, sample_weight: Any) -> Features:
    """The features as they came, with `sample_weight` where heads look for it."""
    if sample_weight is None:
        return features
    outputs = list(labels) if isinstance(labels, Mapping) else []
    if isinstance(sample_weight, Mapping) and not sample_weight.keys() <= set(outputs):
        raise ValueError(
            f"HeadModel: sample_weight must be an array, or a dict with keys among the labels' "
            f"{outputs}, got {list(sample_weight)}."
        )
    named = features if isinstance(features, Mapping) else {"feature": features}
    return {**named, SAMPLE_WEIGHT: sample_weight}


def _chosen(body: Any, head: Head, features: Mapping[str, Any]) -> Any:
    """A body that declares its inputs gets just those. Any other gets every feature."""
    declared = _declared_inputs(body)
    names = list(declared)
    if names and features.keys() >= set(names):
        if isinstance(declared, dict):
            return {name: features[name] for name in names}
        return [features[name] for name in names] if len(names) > 1 else features[names[0]]
    left = features.keys() - _read_by(head)
    if not isinstance(declared, dict) and len(names) == len(left) == 1:
        return features[left.pop()]
    if names:
        raise ValueError(
            f"HeadModel: features must hold the body's inputs {names}, got {list(features)}."
        )
    return features


def _declared_inputs(body: Any) -> dict[str, Any] | list[str]:
    """The names of the body's inputs, in a dict if that is how it takes them."""
    if isinstance(body, tf.keras.Model) and getattr(body, "inputs", None):
        structure = getattr(body, "input", None)
        if not isinstance(structure, Mapping):
            return [tensor.name for tensor in body.inputs]
        return dict(structure)
    if isinstance(body, tf.keras.Sequential) and body.layers:
        return _declared_inputs(body.layers[0])
    takes_one = isinstance(getattr(body, "input_spec", None), tf.keras.layers.InputSpec)
    return ["feature"] if takes_one else []


def _read_by(head: Head) -> set[Any]:
    """The names of the features that are there for the head."""
    if isinstance(head, MultiHead):
        return set().union(*map(_read_by, head.heads.values()))
    if isinstance(head, SequentialHeadWrapper):
        return {head.input_sequence_mask_key, *_read_by(head.static_head)}
    column = getattr(head, "weight_column", None)
    return {getattr(column, "key", column), *getattr(head, "_forwarded", ())}
