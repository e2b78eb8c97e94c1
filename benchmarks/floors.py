"""The heads' arithmetic, written by hand for one case and with no checks."""

import numpy as np
import tensorflow as tf
from sklearn import metrics

BINS = 32_768


def _zeros(*shape):
    return tf.Variable(tf.zeros(shape, tf.float64), trainable=False)


class BinarySums:
    """What a binary head adds up, for all tasks at once."""

    def __init__(self, tasks, thresholds=()):
        self._thresholds = np.float32([0.5, *thresholds])[:, None, None]
        self.state = [_zeros(4 + 2 * len(self._thresholds), tasks), _zeros(tasks * BINS * 2)]

    def update(self, weights, logits, labels, scatter=False):
        chances, positives = tf.sigmoid(logits), weights * labels
        losses = tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)
        columns = [weights * losses, weights, positives, weights * chances]
        for threshold in self._thresholds:
            yes = tf.cast(chances > threshold, tf.float32)
            columns += [weights * yes, positives * yes]
        sums = tf.stack([tf.reduce_sum(column, 0) for column in columns])
        bins = tf.cast(tf.clip_by_value(logits * (BINS / 32) + BINS / 2, 0, BINS - 1), tf.int32)
        bins += np.arange(logits.shape[1], dtype=np.int32) * BINS
        cells = tf.reshape(2 * bins + tf.cast(labels, tf.int32), [-1])  # Hard labels only.
        counts, (totals, histograms) = tf.cast(tf.reshape(weights, [-1]), tf.float64), self.state
        if not scatter:  # On a CPU, a descent at the rate -1 is the fastest way to add.
            rate, zero = np.float64(-1), np.float64(0)
            counted = tf.raw_ops.ResourceSparseApplyProximalGradientDescent(
                var=histograms.handle, alpha=rate, l1=zero, l2=zero, grad=counts, indices=cells
            )
        else:
            counted = tf.raw_ops.ResourceScatterNdAdd(
                ref=histograms.handle, indices=cells[:, None], updates=counts
            )
        self.ops = tf.group(totals.assign_add(tf.cast(sums, tf.float64), read_value=False), counted)

    @staticmethod
    def results(state, suffixes=("",)):
        """Some of the metrics, from the values of `state`."""
        sums, histograms = map(np.asarray, state)
        truths, scores = np.tile([0, 1], BINS), np.repeat(np.arange(BINS), 2)
        results = {}
        for task, suffix in enumerate(suffixes):
            loss, weight, positive, _, yes, hit = sums[:6, task]
            counts = histograms.reshape(len(suffixes), -1)[task]
            results[f"average_loss{suffix}"] = loss / weight
            results[f"accuracy{suffix}"] = 1 - (yes + positive - 2 * hit) / weight
            results[f"auc{suffix}"] = metrics.roc_auc_score(truths, scores, sample_weight=counts)
        return results


def binary_loss(weights, logits, labels):
    return tf.reduce_mean(weights * tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))


def softmax_loss_and_gradient(weights, logits, labels, smoothing):
    """The mean loss, and the gradient of the sum."""
    best = tf.reduce_max(logits, 1, keepdims=True)
    log_total = best + tf.math.log(tf.reduce_sum(tf.exp(logits - best), 1, keepdims=True))
    is_label = tf.equal(tf.cast(labels, tf.int32), tf.range(logits.shape[1]))
    share = smoothing / logits.shape[1]
    targets = tf.where(is_label, 1.0 - smoothing + share, share)
    losses = log_total - tf.reduce_sum(targets * logits, 1, keepdims=True)
    return [tf.reduce_mean(weights * losses), weights * (tf.exp(logits - log_total) - targets)]


class MultiClassSums:
    def __init__(self):
        self._sums = _zeros(3)

    def update(self, logits, labels):
        best = tf.reduce_max(logits, 1, keepdims=True)
        chosen = tf.gather(logits, labels, batch_dims=1)
        log_total = tf.math.log(tf.reduce_sum(tf.exp(logits - best), 1, keepdims=True))
        hits = tf.cast(tf.equal(chosen, best), tf.float32)
        sums = tf.reduce_sum([log_total + best - chosen, hits, tf.ones_like(hits)], [1, 2])
        self._sums.assign_add(tf.cast(sums, tf.float64))

    def results(self):
        loss, hits, rows = self._sums.numpy()
        return {"average_loss": loss / rows, "accuracy": hits / rows}


def top_k(logits, k, width=100):
    """For a multiple of `width` classes."""
    blocks = tf.reshape(logits, [logits.shape[0], -1, width])
    chosen = tf.math.top_k(tf.reduce_max(blocks, 2), k).indices
    candidates = tf.reshape(tf.gather(blocks, chosen, batch_dims=1), [-1, k * width])
    best, places = tf.math.top_k(candidates, k)
    ids = tf.gather(chosen, places // width, batch_dims=1) * width + places % width
    total = tf.reduce_sum(tf.exp(logits - best[:, :1]), 1, keepdims=True)
    return {"top_k_class_ids": ids, "top_k_probabilities": tf.exp(best - best[:, :1]) / total}
