"""Metrics as sums: pass these in a head's `extra_metrics`, or subclass `Metric`."""

from estimator_heads.metrics.base import Counts, Metric
from estimator_heads.metrics.batch import Batch, Kind, Task
from estimator_heads.metrics.calibration import CalibrationError
from estimator_heads.metrics.classes import (
    F1,
    ConfusionMatrix,
    PerClassPrecision,
    PerClassRecall,
    TopKAccuracy,
)
from estimator_heads.metrics.ranking import AveragePrecision, MacroAUC
from estimator_heads.metrics.regression import MAE, R2, RMSE

__all__ = [
    "F1",
    "MAE",
    "R2",
    "RMSE",
    "AveragePrecision",
    "Batch",
    "CalibrationError",
    "ConfusionMatrix",
    "Counts",
    "Kind",
    "MacroAUC",
    "Metric",
    "PerClassPrecision",
    "PerClassRecall",
    "Task",
    "TopKAccuracy",
]
