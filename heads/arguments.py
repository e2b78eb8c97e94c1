"""Checks of the arguments that heads are made with."""

import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import six

from estimator_heads.metrics.base import Metric
from estimator_heads.metrics.batch import Task
from estimator_heads.metrics.histogram import Binning


def count(owner: str, argument: str, value: Any, least: int, most: float = math.inf) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise ValueError(f"{owner}: {argument} must be an integer {bounds}, got {value!r}.")
    return int(value)


def number(
    owner: str, argument: str, value: Any, expected: str, valid: Callable[[float], bool]
) -> float:
    if not isinstance(value, numbers.Real) or not valid(float(value)):
        raise ValueError(f"{owner}: {argument} must be {expected}, got {value!r}.")
    return float(value)


def sequence(owner: str, argument: str, values: Any, length: int | None = None) -> tuple[Any, ...]:
    """A list, tuple or array as a tuple; `None` as an empty one."""
    if values is None:
        return ()
    if isinstance(values, str | bytes | set | dict) or not isinstance(values, Iterable):
        raise ValueError(f"{owner}: {argument} must be a list or an array, got {values!r:.200}.")
    entries = tuple(values)
    if length is not None and len(entries) != length:
        raise ValueError(f"{owner}: {argument} must have {length} entries, got {len(entries)}.")
    return entries


def distinct(owner: str, argument: str, values: Iterable[Any]) -> None:
    for value, times in Counter(values).items():
        if times > 1:
            raise ValueError(f"{owner}: {argument} must be distinct, got {value!r} {times} times.")


def words(owner: str, argument: str, values: Any, length: int | None = None) -> tuple[str, ...]:
    """Distinct strings, given as `str` or as UTF-8 `bytes`."""
    values = sequence(owner, argument, values, length)
    for value in values:
        if not isinstance(value, str | bytes):
            raise ValueError(f"{owner}: {argument} must be strings, got {value!r}.")
    strings = tuple(str(six.ensure_str(value, errors="surrogateescape")) for value in values)
    distinct(owner, argument, strings)
    return strings


def probabilities(owner: str, argument: str, values: Any) -> tuple[float, ...]:
    """Numbers strictly between 0 and 1, without repeats."""
    expected = "strictly between 0 and 1"
    values = sequence(owner, argument, values)
    checked = [number(owner, argument, value, expected, lambda p: 0 < p < 1) for value in values]
    return tuple(dict.fromkeys(checked))


def weights(owner: str, argument: str, values: Any, length: int) -> tuple[float, ...]:
    return tuple(
        number(owner, argument, value, "finite and not negative", lambda w: 0 <= w < math.inf)
        for value in sequence(owner, argument, values, length)
    )


def top_k(owner: str, value: Any, classes: int) -> int | None:
    return None if value is None else count(owner, "top_k", value, 1, classes)


def smoothing(owner: str, value: Any) -> float:
    return number(owner, "label_smoothing", value, "from 0 to 1", lambda share: 0 <= share <= 1)


def binning(owner: str, auc_thresholds: Any, columns: Iterable[int] | None = None) -> Binning:
    if auc_thresholds is not None:
        auc_thresholds = count(owner, "auc_thresholds", auc_thresholds, 2, 100_000)
    return Binning(None if columns is None else tuple(columns), auc_thresholds)


def metrics(owner: str, extra_metrics: Any, task: Task) -> tuple[Metric, ...]:
    extra_metrics = sequence(owner, "extra_metrics", extra_metrics)
    for metric in extra_metrics:
        if not isinstance(metric, Metric):
            raise ValueError(f"{owner}: extra_metrics must be eh.metrics objects, got {metric!r}.")
        if objection := metric.objection(task):
            raise ValueError(f"{owner}: the extra metric {type(metric).__name__} {objection}.")
    distinct(owner, "the names of extra_metrics", [metric.name for metric in extra_metrics])
    return tuple(extra_metrics)
