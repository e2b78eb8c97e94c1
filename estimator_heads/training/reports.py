"""Fits a head's keys to what Keras expects of logs and predictions."""

from collections.abc import Iterable

from estimator_heads.heads.core.base import Predictions

_HIGHER_IS_BETTER = {
    "accuracy",
    "auc",
    "auc_precision_recall",
    "average_precision",
    "f1",
    "precision",
    "r2",
    "recall",
}
_LOWER_IS_BETTER = {"average_loss", "calibration_error", "loss", "mae", "rmse"}


def directions(keys: Iterable[str]) -> dict[str, bool]:
    """Whether a higher value is better, for the keys where one way is."""
    kinds = {key: "accuracy" if key.startswith("top_") else key.split("/")[0] for key in keys}
    known = _HIGHER_IS_BETTER | _LOWER_IS_BETTER
    return {key: kind in _HIGHER_IS_BETTER for key, kind in kinds.items() if kind in known}


def ordered(keys: Iterable[str]) -> list[str]:
    """`loss` first, as Keras has it, then the alphabet."""
    return sorted(keys, key=lambda key: (key != "loss", key))


def sortable(predictions: Predictions) -> Predictions:
    """Keras sorts the keys, so beside a `MultiHead`'s pairs a string becomes a tuple too."""
    if all(isinstance(key, str) for key in predictions):
        return predictions
    return {key if isinstance(key, tuple) else (key,): value for key, value in predictions.items()}


def as_keyed_by_head(predictions: Predictions) -> Predictions:
    """Undoes `sortable`."""
    return {k[0] if isinstance(k, tuple) and len(k) == 1 else k: v for k, v in predictions.items()}
