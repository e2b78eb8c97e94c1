"""Lays all the sums of a head's metrics end to end, so that one op can add them up."""

import dataclasses
import itertools
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from estimator_heads.metrics.base import Counts, Metric, Totals
from estimator_heads.metrics.batch import Batch, Kind, Task


class Packed(NamedTuple):
    """Sums as float32 `values` to add at int32 `cells`. Concatenating two of them adds them."""

    cells: tf.Tensor
    values: tf.Tensor


class Layout(Protocol):
    """How an accumulator reads its vector."""

    @property
    def size(self) -> int: ...

    @property
    def keys(self) -> Sequence[str]: ...

    def results(self, state: tf.Tensor) -> Mapping[str, tf.Tensor]: ...


@dataclasses.dataclass(frozen=True)
class StepMean:
    """The layout of the mean of a value that comes once a step, such as a loss."""

    key: str
    size = 2

    @property
    def keys(self) -> Sequence[str]:
        return [self.key]

    @staticmethod
    def pack(value: tf.Tensor, steps: float) -> Packed:
        return Packed(tf.constant([0, 1]), tf.stack([tf.cast(value, tf.float32), steps]))

    def results(self, state: tf.Tensor) -> Mapping[str, tf.Tensor]:
        return {self.key: tf.cast(tf.math.divide_no_nan(state[0], state[1]), tf.float32)}


class MetricLayout:
    """The layout of a head's metrics. Sums that several of them return are stored once."""

    def __init__(self, task: Task, logits_dimension: int, metrics: Sequence[Metric]) -> None:
        self._task, self._metrics = task, metrics
        with tf.Graph().as_default():
            self._slots, sums = self._collect(_placeholder_batch(task, logits_dimension))
            self._shapes = [self._fixed_shape(value) for value in sums]
            self._sizes = [math.prod(shape) for shape in self._shapes]
            self._starts = [0, *itertools.accumulate(self._sizes)]
            self.size = self._starts[-1]
            self.keys = list(self.results(tf.compat.v1.placeholder(tf.float64, [self.size])))

    def __eq__(self, other: object) -> bool:
        """Equal heads may feed each other's metrics."""
        return other is self or (
            isinstance(other, MetricLayout)
            and (other.keys, other._shapes) == (self.keys, self._shapes)
        )

    def pack(self, batch: Batch) -> Packed:
        """The batch's sums. Its loss comes first: where that is NaN, every result is."""
        _, sums = self._collect(batch)
        scalars, others = {}, []
        for value, start, size in zip(sums, self._starts, self._sizes, strict=False):
            if isinstance(value, Counts):
                cells = _flat(value.cells, tf.int32) + start
                others.append(Packed(cells, _flat(value.weights, tf.float32)))
            elif value.shape.rank == 0:
                scalars[start] = tf.cast(value, tf.float32)
            else:
                cells = np.arange(start, start + size, dtype=np.int32)
                others.append(Packed(cells, _flat(value, tf.float32)))
        return concatenate([Packed(list(scalars), tf.stack(list(scalars.values()))), *others])

    def results(self, state: tf.Tensor) -> Mapping[str, tf.Tensor]:
        parts = tf.split(state, self._sizes)
        totals = [tf.reshape(part, shape) for part, shape in zip(parts, self._shapes, strict=True)]
        spoiled = tf.where(tf.math.is_nan(totals[0]), math.nan, 0.0)
        results: dict[str, tf.Tensor] = {}
        for metric, slots in zip(self._metrics, self._slots, strict=True):
            result = metric.result(Totals(self._task, {k: totals[i] for k, i in slots.items()}))
            named = result if isinstance(result, Mapping) else {metric.name: result}
            if repeated := named.keys() & results:
                raise ValueError(f"two metrics have the key {min(repeated)!r}")
            results |= named
        return _spoil(results, spoiled)

    def _collect(self, batch: Batch) -> tuple[list[dict[str, int]], list[tf.Tensor | Counts]]:
        """Each metric's sums as indices into a list of the distinct ones."""
        distinct = {id(batch.loss): batch.loss}
        named = [metric.sums(batch) for metric in self._metrics]
        distinct |= {id(value): value for sums in named for value in sums.values()}
        index = {identity: i for i, identity in enumerate(distinct)}
        slots = [{key: index[id(value)] for key, value in sums.items()} for sums in named]
        return slots, list(distinct.values())

    @staticmethod
    def _fixed_shape(value: tf.Tensor | Counts) -> tuple[int, ...]:
        if not isinstance(value, tf.Tensor | Counts) or not (
            tf.TensorShape(value.shape).is_fully_defined()
        ):
            raise ValueError(f"a metric's sums must be tensors of fixed shape, got {value!r}")
        return tuple(value.shape)


_layouts: weakref.WeakValueDictionary[Any, MetricLayout] = weakref.WeakValueDictionary()


def layout_of(task: Task, logits_dimension: int, metrics: Sequence[Metric]) -> MetricLayout:
    """Finding a layout builds a graph, so like heads share one. Only our metrics are values."""
    if not all(type(metric).__module__.startswith("estimator_heads.") for metric in metrics):
        return MetricLayout(task, logits_dimension, metrics)
    key = (task, logits_dimension, *((type(m), *vars(m).values()) for m in metrics))
    layout = _layouts[key] = _layouts.get(key) or MetricLayout(task, logits_dimension, metrics)
    return layout


def concatenate(parts: Sequence[Packed]) -> Packed:
    """The sum of several packs."""
    return Packed(*(tf.concat(list(field), 0) for field in zip(*parts, strict=True)))


def _flat(values: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(values if values.shape.rank == 1 else tf.reshape(values, [-1]), dtype)


def _spoil(results: dict[str, tf.Tensor], spoiled: tf.Tensor) -> dict[str, tf.Tensor]:
    """Casts to float32 and adds `spoiled`, in one op for all the scalars."""
    scalars = {key: value for key, value in results.items() if value.shape.rank == 0}
    dtype = next(iter(scalars.values())).dtype
    stacked = tf.stack([tf.cast(value, dtype) for value in scalars.values()])
    done = dict(zip(scalars, tf.unstack(tf.cast(stacked, tf.float32) + spoiled), strict=True))
    return {
        key: done[key] if key in done else tf.cast(value, tf.float32) + spoiled
        for key, value in results.items()
    }


def _placeholder_batch(task: Task, logits_dimension: int) -> Batch:
    def rows(width: int, dtype: tf.DType = tf.float32) -> tf.Tensor:
        return tf.compat.v1.placeholder(dtype, [None, width])

    return Batch(
        task,
        labels=rows(task.label_width, tf.int64 if task.kind is Kind.MULTI_CLASS else tf.float32),
        logits=rows(logits_dimension),
        weights=rows(task.loss_width),
        weighted_losses=rows(task.loss_width),
        loss_weights=rows(task.loss_width),
        activation=lambda _: rows(task.columns),
    )
