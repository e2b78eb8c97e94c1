"""Makes a SavedModel's signatures, by pairing what is fed with what is served."""

from collections.abc import Mapping

import tensorflow as tf
from absl import logging

from estimator_heads.export.outputs import (
    ClassificationOutput,
    ExportOutput,
    PredictOutput,
    RegressionOutput,
    SignatureDef,
)
from estimator_heads.export.receivers import Tensors, named_tensors

DEFAULT_KEY: str = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY


def build_all_signature_defs(
    receiver_tensors: Tensors,
    export_outputs: Mapping[str, ExportOutput],
    receiver_tensors_alternatives: Mapping[str, Tensors] | None = None,
    serving_only: bool = True,
) -> dict[str, SignatureDef]:
    """One signature for each receiver and output that fit together. The rest are logged.

    Args:
        receiver_tensors: A dict of dense or sparse tensors, or one tensor, keyed `input`.
        export_outputs: Outputs by signature name.
        receiver_tensors_alternatives: Other receivers; their signatures are named `other:output`.
        serving_only: Leaves out signatures that are not classify, regress or predict.

    Returns:
        `SignatureDef`s by name.

    Example:
        `build_all_signature_defs(examples, spec.export_outputs)["serving_default"]`
    """
    _check_outputs(export_outputs)
    receivers = {"": receiver_tensors}
    for name, alternative in (receiver_tensors_alternatives or {}).items():
        receivers[f"{name}:"] = alternative
    signatures = {}
    for prefix, receiver in receivers.items():
        inputs = named_tensors(receiver, "receiver_tensors")
        for key, output in export_outputs.items():
            name = f"{prefix}{key}"
            try:
                signature = output.as_signature_def(inputs)
            except ValueError as reason:
                logging.warning("The signature %r is left out: %s", name, reason)
                continue
            if serving_only and not tf.compat.v1.saved_model.is_valid_signature(signature):
                logging.warning("The signature %r is left out: Serving cannot run it.", name)
                continue
            signatures[name] = signature
    return signatures


def with_default(export_outputs: Mapping[str, ExportOutput]) -> dict[str, ExportOutput]:
    """The outputs with a `serving_default` among them. A single output gets that name as well."""
    _check_outputs(export_outputs)
    if len(export_outputs) == 1:
        return {DEFAULT_KEY: next(iter(export_outputs.values())), **export_outputs}
    if export_outputs and DEFAULT_KEY not in export_outputs:
        raise ValueError(
            f"One of several export_outputs must be {DEFAULT_KEY!r}, got {list(export_outputs)}."
        )
    return dict(export_outputs)


def default_output(preferred: ExportOutput | None, predict: PredictOutput) -> ExportOutput:
    """The default output: `preferred` wherever Serving can run it, and `predict` otherwise.

    That also depends on the receiver, which is not known yet, so `predict` is kept as a fallback.
    """
    if isinstance(preferred, ClassificationOutput) and preferred.fits_serving():
        return ClassificationOutput(preferred.scores, preferred.classes, fallback=predict)
    if isinstance(preferred, RegressionOutput) and preferred.fits_serving():
        return RegressionOutput(preferred.value, fallback=predict)
    return predict


def _check_outputs(export_outputs: object) -> None:
    if not isinstance(export_outputs, Mapping):
        raise TypeError(f"export_outputs must be a dict, got {export_outputs!r}.")
    for key, output in export_outputs.items():
        if not hasattr(output, "as_signature_def"):
            raise TypeError(f"export_outputs[{key!r}] must be an ExportOutput, got {output!r}.")
