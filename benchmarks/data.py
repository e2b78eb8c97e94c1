"""Seeded batches."""

import numpy as np

THRESHOLDS = [0.25, 0.5, 0.75]


def binary(rows, tasks=1):
    """Weights, logits and labels, each `[rows, tasks]`. The logits are calibrated."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, (rows, tasks))
    labels = rng.random(logits.shape) < 1 / (1 + np.exp(-logits))
    return [x.astype(np.float32) for x in (rng.uniform(0.5, 2, logits.shape), logits, labels)]


def multi_class(rows, classes):
    """Logits `[rows, classes]`, and ids `[rows, 1]` that the logits often get right."""
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((rows, classes), np.float32)
    labels = rng.integers(classes, size=(rows, 1))
    logits[np.arange(rows), labels[:, 0]] += 3
    return logits, labels


def weighted_multi_class(rows, classes):
    """Weights `[rows, 1]`, then as `multi_class`."""
    return [binary(rows)[0], *multi_class(rows, classes)]
