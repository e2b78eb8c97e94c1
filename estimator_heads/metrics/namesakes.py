"""Lends a direction to a metric that declares none, but is named like a built-in one."""

from collections.abc import Iterable

from estimator_heads.metrics import classes, ranking, regression
from estimator_heads.metrics.calibration import CalibrationError
from estimator_heads.metrics.histogram import Binning
from estimator_heads.metrics.means import AverageLoss

_BUILT_IN = (
    AverageLoss(),
    CalibrationError(),
    classes.Accuracy(),
    classes.F1(),
    classes.PerClassPrecision(),
    classes.PerClassRecall(),
    classes.TopKAccuracy(1),
    ranking.AveragePrecision(),
    *ranking.auc_metrics(Binning()),
    regression.MAE(),
    regression.R2(),
    regression.RMSE(),
)


def directions(keys: Iterable[str]) -> dict[str, bool]:
    """Whether higher is better, for each key that is named like a built-in metric or a loss.

    The Keras metrics of a `tf.estimator.Head` declare no direction, and a callback that monitors
    their `accuracy` should still work.
    """
    known = {"loss": False} | {_stem(m.name): bool(m.higher_is_better) for m in _BUILT_IN}
    return {key: known[_stem(key)] for key in keys if _stem(key) in known}


def _stem(key: str) -> str:
    """A key without the class, the head's name, or the `k` of a top-k metric."""
    return "top_k" if key.startswith("top_") else key.split("/")[0]
