"""Calls a `model_fn` with the arguments that it takes."""

from collections.abc import Callable
from typing import Any

from estimator_heads.specs.estimator_spec import EstimatorSpec
from estimator_heads.validation import argument_names


def call_model_fn(
    model_fn: Callable[..., Any], features: Any, labels: Any, mode: str, params: Any, config: Any
) -> EstimatorSpec:
    """The function's spec as one of ours, whether it returns that, a TPU's or `tf.estimator`'s."""
    taken = argument_names(model_fn)
    if labels is not None and "labels" not in taken:
        raise ValueError(f"The input_fn gives labels, but the model_fn takes only {taken}.")
    offered = {"labels": labels, "mode": mode, "params": params, "config": config}
    spec = model_fn(features=features, **{k: v for k, v in offered.items() if k in taken})
    if hasattr(spec, "as_estimator_spec"):
        spec = spec.as_estimator_spec()
    if getattr(spec, "_fields", None) != EstimatorSpec._fields:
        raise ValueError(f"A model_fn must return an EstimatorSpec, got {spec!r}.")
    return spec if isinstance(spec, EstimatorSpec) else EstimatorSpec(*spec)
