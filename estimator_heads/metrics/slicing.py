"""Reads a head's `slices`, and finds the slices of each row.

`{"city": ["Oslo", "Lima"], "is_new": [1]}` divides a batch in two ways, into five segments:

    0 city=Oslo    1 city=Lima    2 other cities    3 is_new=1    4 other values of is_new
"""

import contextlib
import itertools
import numbers
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from estimator_heads import placement, validation
from estimator_heads.lookup import Lookup

Slices: TypeAlias = Mapping[str, Iterable[str | bytes | int]]
"""The values to report on, by the name of a string or integer feature."""

MOST_SLICES = 4096


class Slicing:
    """The segments into which `slices` divides a batch.

    Attributes:
        features: The names of the features.
        starts: Each feature's first segment, then the number of segments.
        names: What each segment that is reported adds to a metric's key, by segment.
    """

    def __init__(self, owner: str, slices: Slices) -> None:
        if not isinstance(slices, Mapping):
            raise ValueError(
                f"{owner}: slices must be a dict of values by feature, got {slices!r:.200}."
            )
        self._owner = owner
        self.features = validation.words(owner, "the features of slices", list(slices))
        listed = [_listed(owner, f"slices[{key!r}]", values) for key, values in slices.items()]
        validation.count(owner, "the number of slices", sum(map(len, listed)), 1, MOST_SLICES)
        self._lookups = list(map(_lookup, listed))
        self.starts = [0, *itertools.accumulate(len(values) + 1 for values in listed)]
        self.names = {
            start + position: f"{feature}={_as_text(value)}"
            for feature, start, values in zip(self.features, self.starts, listed, strict=False)
            for position, value in enumerate(values)
        }
        validation.distinct(owner, "the names of slices", self.names.values())

    def features_with(self, value: int) -> set[str]:
        """The features that have a slice for this value."""
        pairs = zip(self.features, self._lookups, strict=True)
        return {name for name, lookup in pairs if value in lookup.entries.tolist()}

    def segments(self, features: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, ...]:
        """For each feature, the segment of each row, as int64 `[rows]`."""
        found = []
        for name, lookup, start in zip(self.features, self._lookups, self.starts, strict=False):
            values, are_words = features[name], lookup.entries.dtype == object
            if values.dtype not in ([tf.string] if are_words else [tf.int64, tf.bool]):
                raise ValueError(
                    f"{self._owner}: the feature {name!r} must be "
                    f"{'strings' if are_words else 'integers'}, as its slices are, "
                    f"got {values.dtype.name}."
                )
            with placement.on_the_host() if are_words else contextlib.nullcontext():
                positions = lookup.positions(values)
            found.append(positions + start if start else positions)
        return tuple(found)


def _listed(
    owner: str, argument: str, given: Iterable[str | bytes | int]
) -> tuple[str, ...] | tuple[int, ...]:
    """One feature's values, which must be distinct, and all strings or all integers."""
    values = validation.sequence(owner, argument, given, most=MOST_SLICES)
    validation.count(owner, f"the length of {argument}", len(values), 1, MOST_SLICES)
    if isinstance(values[0], str | bytes):
        return validation.words(owner, argument, values)
    for value in values:
        if not isinstance(value, numbers.Integral | np.bool_) or not -(2**63) <= int(value) < 2**64:
            raise ValueError(
                f"{owner}: {argument} must be all strings or all 64-bit integers, got {value!r}."
            )
    validation.distinct(owner, argument, values)
    return tuple(bool(v) if isinstance(v, bool | np.bool_) else int(v) for v in values)


def _lookup(values: tuple[str, ...] | tuple[int, ...]) -> Lookup:
    words = [value.encode(errors="surrogateescape") for value in values if isinstance(value, str)]
    if words:
        return Lookup(np.array(words, object))
    # An unsigned value wraps around, as the feature does when it is cast.
    return Lookup(np.array([int(value) % 2**64 for value in values], np.uint64).view(np.int64))


def _as_text(value: object) -> str:
    """A key must be valid text to reach an event file, so stray bytes are spelled out."""
    return str(value).encode(errors="surrogateescape").decode(errors="backslashreplace")
