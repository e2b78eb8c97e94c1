"""What a head's loss and metrics have in common: one reading of the batch, and the penalty."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from estimator_heads.distribute import replicas
from estimator_heads.metrics.accumulator import Accumulator
from estimator_heads.metrics.layout import Packed, StepMean
from estimator_heads.metrics.running import RunningMetric, running_metrics

_T = TypeVar("_T")
_readings: contextvars.ContextVar[dict[Any, Any] | None] = contextvars.ContextVar(
    "readings", default=None
)


@contextlib.contextmanager
def one_reading_per_batch() -> Iterator[None]:
    """Within this, `once` remembers, so that a spec's graph holds each computation once."""
    token = _readings.set({} if _readings.get() is None else _readings.get())
    try:
        yield
    finally:
        _readings.reset(token)


def once(compute: Callable[..., _T], *arguments: Any) -> _T:
    """`compute(*arguments)`, or its earlier result for the very same objects."""
    readings = _readings.get()
    if readings is None:
        return compute(*arguments)
    key = (compute, tf.compat.v1.get_default_graph(), *map(id, arguments))
    if key not in readings:
        readings[key] = (compute(*arguments), arguments)  # Kept alive, so that ids stay theirs.
    return readings[key][0]  # type: ignore[no-any-return]


def total_penalty(penalties: Sequence[Any] | None) -> tf.Tensor | None:
    """The sum of regularization losses, as this copy of the model adds it to its loss."""
    return None if penalties is None else once(_total_penalty, penalties)


def _total_penalty(penalties: Sequence[Any]) -> tf.Tensor:
    terms = [tf.cast(term, tf.float32) for term in tf.nest.flatten(penalties)]
    scalars = [term if term.shape.rank == 0 else tf.reduce_sum(term) for term in terms]
    return replicas.current().regularization(tf.add_n(scalars or [tf.constant(0.0)]))


def step_mean(key: str) -> dict[str, RunningMetric]:
    """A metric for the mean over steps of a loss."""
    return running_metrics(Accumulator(StepMean(key)))


def step_sums(loss: tf.Tensor) -> Packed | None:
    """What this copy of the model adds to a `step_mean`, given its loss."""
    copy = replicas.current()
    return StepMean.pack(loss, copy.share) if copy.leads else None
