"""A histogram of logits by label, from which ranking metrics are read in fixed memory."""

import dataclasses

import numpy as np
import tensorflow as tf

from estimator_heads.metrics.base import Counts
from estimator_heads.metrics.batch import Batch

# A logit's bin adds two scales of its magnitude. The even one separates logits that crowd around
# a base rate. The logarithmic one separates those that are all tiny, or all huge.
_EVEN_LIMIT, _EVEN_BINS_PER_UNIT = 16.0, 768.0
_SMALLEST, _OCTAVES, _OCTAVE_BITS = np.float32(2.0**-18), 32, 7
_BINS_PER_SIGN = int(_EVEN_LIMIT * _EVEN_BINS_PER_UNIT) + (_OCTAVES << _OCTAVE_BITS)
_MANTISSA_BITS = 23

# Many columns share a budget of 32 MB by merging neighbouring bins, up to eight into one.
_BIN_BUDGET, _MOST_HALVINGS = 2**21, 3
MOST_COLUMNS = 4096


@dataclasses.dataclass(frozen=True)
class Binning:
    """Which histograms to keep.

    Attributes:
        columns: One histogram for each of these columns, or `None` to pool all columns in one.
        thresholds: This many evenly spaced probability thresholds, as in Keras; `None` bins logits.
    """

    columns: tuple[int, ...] | None = None
    thresholds: int | None = None


def histogram(batch: Batch, binning: Binning) -> Counts:
    """The weight of negatives and of positives in each bin, `[2, histograms, bins]`."""
    scores = batch.logits if binning.thresholds is None else batch.predictions
    labels, weights, count = batch.labels, batch.weights, len(binning.columns or [None])
    if binning.columns not in (None, tuple(range(batch.task.columns))):
        scores, labels = (tf.gather(part, binning.columns, axis=1) for part in (scores, labels))
    if binning.thresholds is None:
        cells, bins = _logit_bins(scores, count)
    else:
        bins = binning.thresholds - 1
        cells = probability_bins(scores, bins)
    if count > 1:
        cells += np.arange(count, dtype=np.int32) * bins
    positives = weights * labels
    return Counts(
        tf.concat([cells, cells + count * bins], 0),
        tf.concat([weights - positives, positives], 0),
        (2, count, bins),
    )


def _logit_bins(logits: tf.Tensor, histograms: int) -> tuple[tf.Tensor, int]:
    size = tf.abs(logits)
    even = tf.cast(tf.minimum(size, _EVEN_LIMIT) * _EVEN_BINS_PER_UNIT, tf.int32)
    # A float's bits are its logarithm, near enough, and the same on every device.
    shift = _MANTISSA_BITS - _OCTAVE_BITS
    logarithmic = tf.bitwise.right_shift(tf.bitcast(size + _SMALLEST, tf.int32), shift)
    steps = even + (logarithmic - (int(_SMALLEST.view(np.int32)) >> shift))
    steps = tf.minimum(tf.maximum(steps, 0), _BINS_PER_SIGN - 1)
    cells = tf.where(logits > 0, _BINS_PER_SIGN + steps, (_BINS_PER_SIGN - 1) - steps)
    excess = (histograms * 2 * _BINS_PER_SIGN - 1) // _BIN_BUDGET
    halvings = min(excess.bit_length(), _MOST_HALVINGS)
    if halvings:
        cells = tf.bitwise.right_shift(cells, halvings)
    return cells, 2 * _BINS_PER_SIGN >> halvings


def probability_bins(probabilities: tf.Tensor, bins: int) -> tf.Tensor:
    """Which of `bins` equal ranges each probability is in. An edge belongs to the lower one."""
    cells = tf.cast(tf.math.ceil(probabilities * bins), tf.int32) - 1
    return tf.minimum(tf.maximum(cells, 0), bins - 1)
