"""Finds what can be drawn among an evaluation's results, by their keys."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from estimator_heads import validation
from estimator_heads.metrics import curves
from estimator_heads.metrics.classes import ConfusionMatrix
from estimator_heads.metrics.means import RowCount

Results: TypeAlias = Mapping[str, Any]
ClassNames: TypeAlias = Sequence[str] | Mapping[str | None, Sequence[str] | None] | None
Array: TypeAlias = npt.NDArray[np.float64]

_HEADLINE_METRICS = ("auc", "ndcg", "accuracy", "recall@10", "average_loss")


@dataclasses.dataclass
class Curves:
    """One kind of curve: `[points, 3]` by the name of a task or head."""

    key: str
    lines: dict[str, Array]


@dataclasses.dataclass
class Confusion:
    key: str
    matrix: Array
    classes: Sequence[str]


@dataclasses.dataclass
class Slices:
    """One metric by one feature. The three lists have an entry for each slice."""

    key: str
    overall: float
    names: list[str]
    values: list[float]
    rows: list[float]


Panel: TypeAlias = Curves | Confusion | Slices


def find(results: Results, class_names: ClassNames, metrics: Sequence[str] | None) -> list[Panel]:
    named = {key: value for key, value in results.items() if isinstance(key, str)}
    return [*_curves(named), *_confusions(named, class_names), *_slices(named, metrics)]


def under(results: Results, stem: str) -> dict[str, Any]:
    """The results keyed `stem` or `stem/<ending>`, by ending."""
    return {
        key[len(stem) + 1 :]: value
        for key, value in results.items()
        if key == stem or key.startswith(f"{stem}/")
    }


def _curves(results: Results) -> Iterator[Curves]:
    for key in (curves.ROC, curves.PRECISION_RECALL, curves.CALIBRATION):
        found = under(results, key).items()
        if lines := {name: np.asarray(line) for name, line in found if np.shape(line)[1:] == (3,)}:
            yield Curves(key, lines)


def _confusions(results: Results, class_names: ClassNames) -> Iterator[Confusion]:
    for head, matrix in under(results, ConfusionMatrix.name).items():
        if np.ndim(matrix) != 2 or len(matrix) != np.shape(matrix)[1]:
            continue
        given = class_names.get(head or None) if isinstance(class_names, Mapping) else class_names
        names = validation.sequence("draw", "class_names", given, len(matrix)) or range(len(matrix))
        classes = [
            name.decode(errors="replace") if isinstance(name, bytes) else str(name)
            for name in names
        ]
        yield Confusion(_joined(ConfusionMatrix.name, head), np.asarray(matrix), classes)


def _slices(results: Results, metrics: Sequence[str] | None) -> Iterator[Slices]:
    missing = set(metrics or ())
    for (head, feature), values in _sliced_values(results).items():
        keys = {value: _joined(f"{feature}={value}", head) for value in values}
        some_key = next(iter(keys.values()))
        present = [m for m in metrics or _HEADLINE_METRICS if f"{m}/{some_key}" in results]
        missing -= set(present)
        for metric in present if metrics else present[:1]:
            yield Slices(
                f"{_joined(metric, head)} by {feature}",
                float(results[_joined(metric, head)]),
                values,
                [float(results[f"{metric}/{key}"]) for key in keys.values()],
                [float(results[f"{RowCount.name}/{key}"]) for key in keys.values()],
            )
    if missing:
        raise ValueError(f"draw: metrics must be sliced in the results, got {sorted(missing)}.")


def _sliced_values(results: Results) -> dict[tuple[str, str], list[str]]:
    """The values by head and feature, from the keys `rows[/<feature>=<value>][/<head>]`."""
    endings = under(results, RowCount.name)
    tails = {ending[at + 1 :] for ending in endings for at, c in enumerate(ending) if c == "/"}
    heads = [each for each in endings if "=" not in each or each in tails]
    found: dict[tuple[str, str], list[str]] = {}
    for ending in (each for each in endings if each not in heads):
        owners = [head for head in heads if not head or ending.endswith(f"/{head}")]
        if (head := max(owners, key=len, default=None)) is not None:
            feature, _, value = (ending[: -len(head) - 1] if head else ending).partition("=")
            found.setdefault((head, feature), []).append(value)
    return found


def _joined(key: str, head: str) -> str:
    return f"{key}/{head}" if head else key
