"""What `eh.compare` returns."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = ("metric", "old", "new", "difference", "95% interval", "")


class Difference(NamedTuple):
    """One metric of two models, on the same rows.

    Attributes:
        difference: `new - old`.
        low: The lower end of its 95% interval, or NaN if there were too few units.
        high: The upper end.
        verdict: Empty if the interval holds 0. Else `"better"` or `"worse"`, which `new` is, or
            `"differs"` for a metric that is better neither high nor low.
    """

    old: float
    new: float
    difference: float
    low: float
    high: float
    verdict: str

    @classmethod
    def of(
        cls, old: float, new: float, margin: float, higher_is_better: bool | None
    ) -> "Difference":
        gap, verdict = new - old, ""
        if abs(gap) > margin:
            verdict = "better" if (gap > 0) == higher_is_better else "worse"
            verdict = "differs" if higher_is_better is None else verdict
        return cls(old, new, gap, gap - margin, gap + margin, verdict)


class Comparison(Mapping[str, Difference]):
    """A `Difference` for each metric's key. It prints as a table.

    Attributes:
        rows: How many rows each slice had, by keys such as `rows/city=Oslo`.
    """

    def __init__(self, differences: Mapping[str, Difference], rows: Mapping[str, float]) -> None:
        self._differences, self.rows = dict(differences), dict(rows)

    def __getitem__(self, key: str) -> Difference:
        return self._differences[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._differences)

    def __len__(self) -> int:
        return len(self._differences)

    def __repr__(self) -> str:
        table = [_COLUMNS, *(_cells(*item) for item in self.items())]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join(
            "  ".join(
                [key.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), verdict]
            ).rstrip()
            for key, *numbers, verdict in table
        )

    def to_dataframe(self) -> "pd.DataFrame":
        """A row for each metric, and a column for each field of `Difference`. It needs pandas."""
        import pandas as pd

        return pd.DataFrame(list(self.values()), pd.Index(list(self), name="metric"))


def _cells(key: str, found: Difference) -> tuple[str, ...]:
    interval = "unknown" if math.isnan(found.low) else f"{found.low:+.3g} to {found.high:+.3g}"
    figures = f"{found.old:.4g}", f"{found.new:.4g}", f"{found.difference:+.3g}"
    return key, *figures, interval, found.verdict
