"""`Curves` against counts of the rows above each threshold."""

import numpy as np
from scipy import special
from sklearn import calibration
from sklearn import metrics as sk

import estimator_heads as eh
from tests.graphs import assert_close


def test_every_curve():
    rng = np.random.default_rng(0)
    logits = rng.normal(-1, 2, 5000)
    chances = special.expit(logits)
    labels = rng.random(5000) < chances**2
    head = eh.BinaryClassHead(extra_metrics=[eh.metrics.Curves()])
    metrics = head.update_metrics(head.metrics(), {}, logits[:, None], labels)
    roc, pr, bins, table = (
        metrics[f"curves/{name}"].result().numpy()
        for name in ("roc", "precision_recall", "calibration", "by_threshold")
    )
    above = chances >= roc[1:, 2:]
    assert_close(roc[1:, :2], np.c_[above[:, ~labels].mean(1), above[:, labels].mean(1)], 2e-3)
    assert_close(pr[1:, 1], (above & labels).sum(1) / above.sum(1), 2e-3)
    assert_close(sk.auc(roc[:, 0], roc[:, 1]), sk.roc_auc_score(labels, logits), 1e-3)
    found, predicted = calibration.calibration_curve(
        labels, chances, n_bins=10, strategy="quantile"
    )
    assert_close(bins[:, :2], np.c_[predicted, found], 5e-3)
    for step in (0, 30, 50, 100):
        tn, fp, fn, tp = sk.confusion_matrix(labels, chances >= step / 100).ravel()
        np.testing.assert_allclose(table[:4, step], [tp, fp, tn, fn], atol=2)
