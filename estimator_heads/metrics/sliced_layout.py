"""Keeps a head's sums once for each slice.

The totals are a matrix, with a row for each number of the plain layout and a column for each
segment of the `Slicing`. Nothing is kept for the whole batch: its totals are the sum of the first
feature's columns. So with one feature, a row is scattered into a histogram only once.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_heads import compat, placement
from estimator_heads.metrics.base import Counts
from estimator_heads.metrics.batch import Batch
from estimator_heads.metrics.layout import MetricLayout, Packed, concatenate, flat
from estimator_heads.metrics.means import RowCount
from estimator_heads.metrics.slicing import Slicing
from estimator_heads.shapes import static_size

_MOST_MEGABYTES = 256


class SlicedLayout:
    """Reports what the `plain` layout does, and each scalar of it again for each slice."""

    def __init__(self, plain: MetricLayout, slicing: Slicing) -> None:
        self._plain, self._slicing, self._segments = plain, slicing, slicing.starts[-1]
        self.size = plain.size * self._segments
        if (megabytes := self.size * 8 / 2**20) > _MOST_MEGABYTES:
            raise ValueError(
                f"slices may take at most {_MOST_MEGABYTES} MB, got {len(slicing.names)} that need "
                f"{megabytes:,.0f} MB. List fewer values, or shrink AUC with auc_thresholds"
            )
        names = slicing.names.values()
        self._plain_keys = {f"{key}/{name}": key for name in names for key in plain.scalar_keys}
        self.keys = [*plain.keys, *self._plain_keys]

    def __eq__(self, other: object) -> bool:
        return other is self or (
            isinstance(other, SlicedLayout)
            and (other._plain, other.keys) == (self._plain, self.keys)
        )

    def is_higher_better(self, key: str) -> bool | None:
        return self._plain.is_higher_better(self._plain_keys.get(key, key))

    def pack(self, batch: Batch) -> Packed:
        plain, segments = self._plain, self._slicing.segments(batch.features)
        row_by_row = [metric for metric in plain.metrics if metric.sums_row_by_row]
        by_row = plain.sums(_RowByRow(**_fields(batch)), row_by_row)
        parts = [Packed(None, None, self._dense_by_segment(by_row, segments))]
        for slot, value in by_row.items():
            if isinstance(value, Counts):
                parts += [self._counts_by_segment(slot, value, each) for each in segments]
        if others := [slot for slot in range(len(plain.sizes)) if slot not in by_row]:
            parts.append(self._segment_by_segment(batch, segments, others))
        return concatenate(parts)

    def _dense_by_segment(
        self, by_row: Mapping[int, tf.Tensor | Counts], segments: tuple[tf.Tensor, ...]
    ) -> tf.Tensor:
        """The matrix's first rows, as `[1, dense size * segments]`."""
        plain, count = self._plain, self._segments
        # The rows are added one after another, which in float32 would lose the later ones' digits.
        dtype = tf.float32 if compat.in_xla() else tf.float64

        def totals_of(slot: int) -> tf.Tensor:
            if slot not in by_row:
                return tf.zeros([count, plain.sizes[slot]], dtype)
            rows = tf.cast(by_row[slot], dtype)
            return tf.add_n([tf.math.unsorted_segment_sum(rows, each, count) for each in segments])

        slots = range(plain.starts.index(plain.dense_size))
        total = tf.cast(tf.concat([totals_of(slot) for slot in slots], 1), tf.float32)
        return tf.reshape(tf.transpose(total), [1, plain.dense_size * count])

    def _counts_by_segment(self, slot: int, counts: Counts, segments: tf.Tensor) -> Packed:
        dtype = placement.index_dtype(counts.weights)
        first_cells = tf.cast(segments[:, None], dtype) + self._plain.starts[slot] * self._segments
        cells = tf.cast(counts.cells, dtype) * self._segments + first_cells
        return Packed(flat(cells, dtype), flat(counts.weights, tf.float32))

    def _segment_by_segment(
        self, batch: Batch, segments: tuple[tf.Tensor, ...], slots: list[int]
    ) -> Packed:
        """The sums of metrics that must be given each segment as a batch of its own."""
        plain, segments_by_row = self._plain, tf.stack(segments, 1)
        metrics = [metric for metric in plain.metrics if not metric.sums_row_by_row]

        def sums_of(segment: tf.Tensor) -> tf.Tensor:
            is_inside = tf.reduce_any(tf.equal(segments_by_row, segment), 1)
            sums = plain.sums(_only_rows(batch, is_inside), metrics)
            vector = tf.concat([_as_dense_vector(sums[slot]) for slot in slots], 0)
            # An empty segment adds nothing, even if a mean of its rows is NaN.
            return tf.where(tf.reduce_any(is_inside), vector, 0.0)

        values = _for_each(sums_of, tf.range(self._segments, dtype=tf.int64))
        places = np.concatenate(
            [plain.starts[slot] + np.arange(plain.sizes[slot]) for slot in slots]
        )
        dtype = placement.index_dtype(values)
        cells = tf.range(self._segments, dtype=dtype)[:, None] + places * self._segments
        return Packed(flat(cells, dtype), flat(values, tf.float32))

    def results(self, state: tf.Tensor) -> Mapping[str, tf.Tensor]:
        plain, keys = self._plain, self._plain.scalar_keys
        by_segment = tf.transpose(tf.reshape(state, [plain.size, self._segments]))

        def scalars_of(totals: tf.Tensor) -> tf.Tensor:
            results = plain.results(totals)
            # A ratio of nothing is 0, which would pass for a result.
            is_known = tf.not_equal(results[RowCount.name], 0) | np.isin(keys, [RowCount.name])
            return tf.where(is_known, tf.stack([results[key] for key in keys]), math.nan)

        table = _for_each(scalars_of, tf.gather(by_segment, list(self._slicing.names)))
        sliced = tf.unstack(tf.reshape(table, [len(self._plain_keys)]))
        whole = plain.results(tf.reduce_sum(by_segment[: self._slicing.starts[1]], 0))
        return {**whole, **dict(zip(self._plain_keys, sliced, strict=True))}


class _RowByRow(Batch):
    """A batch whose sums stay `[rows, size]`, as if each row were a batch of its own."""

    def sum(self, values: tf.Tensor, axis: int | None = None) -> tf.Tensor:
        is_done = axis == 0 or static_size(values, 1) == 1
        return values if is_done else tf.reduce_sum(values, 1, keepdims=True)


def _for_each(function: Callable[[tf.Tensor], tf.Tensor], rows: tf.Tensor) -> tf.Tensor:
    """A loop, so that the graph is no larger for many slices than for one."""
    unconverted = tf.autograph.experimental.do_not_convert(function)
    return tf.map_fn(unconverted, rows, fn_output_signature=tf.float32)


def _fields(batch: Batch) -> dict[str, Any]:
    return {f.name: getattr(batch, f.name) for f in dataclasses.fields(batch) if f.init}


def _only_rows(batch: Batch, is_inside: tf.Tensor) -> Batch:
    """A batch of the chosen rows. XLA needs fixed shapes, so there the others get weight 0."""

    def chosen(value: object) -> object:
        if not isinstance(value, tf.Tensor):
            return value
        if compat.in_xla():
            return tf.where(is_inside[:, None], value, tf.zeros([], value.dtype))
        return tf.boolean_mask(value, is_inside)

    fields = _fields(batch)
    del fields["task"], fields["activation"]
    return dataclasses.replace(batch, **tf.nest.map_structure(chosen, fields))


def _as_dense_vector(value: tf.Tensor | Counts) -> tf.Tensor:
    """A sum as a dense float32 vector."""
    if not isinstance(value, Counts):
        return flat(value, tf.float32)
    weights, cells = flat(value.weights, tf.float32), flat(value.cells, tf.int64)
    return tf.math.unsorted_segment_sum(weights, cells, math.prod(value.shape))
