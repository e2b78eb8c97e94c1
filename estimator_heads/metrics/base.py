"""A metric is two pure functions: the sums of a batch, and the result of any total of sums."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import ClassVar, TypeAlias

import tensorflow as tf

from estimator_heads.metrics.batch import Batch, Kind, Task

Result: TypeAlias = tf.Tensor | Mapping[str, tf.Tensor]


@dataclasses.dataclass(frozen=True, eq=False)
class Counts:
    """A sum too large to write out for each batch, such as a histogram.

    It stands for zeros of `shape`, with each of `weights` added at its flat position in `cells`.
    """

    cells: tf.Tensor
    weights: tf.Tensor
    shape: tuple[int, ...]


Sums = Mapping[str, tf.Tensor | Counts]


class Totals(dict[str, tf.Tensor]):
    """A metric's sums, added over all batches, as dense float64 tensors."""

    def __init__(self, task: Task, totals: Mapping[str, tf.Tensor]) -> None:
        super().__init__(totals)
        self.task = task


class Metric(abc.ABC):
    """A description of a metric. It has no state, so one object can serve many heads.

    Example:
        ```
        class Bias(Metric):
            name = "bias"

            def sums(self, batch):
                return {"sum": batch.total(batch.predictions - batch.labels), "n": batch.weight}

            def result(self, sums):
                return sums["sum"] / sums["n"]
        ```
    """

    kinds: ClassVar[tuple[Kind, ...]] = tuple(Kind)

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The key of the result."""

    @abc.abstractmethod
    def sums(self, batch: Batch) -> Sums:
        """Tensors of fixed shape, such that those of two batches add up to those of both."""

    @abc.abstractmethod
    def result(self, sums: Totals) -> Result:
        """The metric's value, or several values by key."""

    def objection(self, task: Task) -> str | None:
        """Why the metric does not fit a task, if it does not."""
        if task.kind in self.kinds:
            return None
        return f"is for {', '.join(kind.value for kind in self.kinds)} heads, not {task.kind.value}"


def ratio(numerator: tf.Tensor, denominator: tf.Tensor) -> tf.Tensor:
    """A quotient that is 0 when there is nothing to divide by."""
    return tf.math.divide_no_nan(numerator, denominator)


def by_name(prefix: str, values: tf.Tensor, task: Task) -> dict[str, tf.Tensor]:
    """A vector with one value a class or task, keyed `prefix/name`."""
    return {f"{prefix}/{task.name_of(i)}": value for i, value in enumerate(tf.unstack(values))}


def mean_where_defined(values: tf.Tensor) -> tf.Tensor:
    """The mean of the values that are not NaN; NaN if all are."""
    defined = ~tf.math.is_nan(values)
    total = tf.reduce_sum(tf.where(defined, values, tf.zeros_like(values)))
    return total / tf.reduce_sum(tf.cast(defined, values.dtype))


def too_many_classes(task: Task, limit: int) -> str | None:
    """An objection for a metric whose state or keys grow with the classes."""
    return (
        f"takes at most {limit:,} classes, got {task.classes:,}" if task.classes > limit else None
    )


def check_choice(metric: Metric, argument: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        owner = type(metric).__name__
        raise ValueError(f"{owner}: {argument} must be one of {choices}, got {value!r}.")


def check_count(metric: Metric, argument: str, value: object) -> None:
    if not hasattr(value, "__index__") or value.__index__() < 1:
        owner = type(metric).__name__
        raise ValueError(f"{owner}: {argument} must be a positive integer, got {value!r}.")
