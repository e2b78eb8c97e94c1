"""`GroupedAUC` against scikit-learn, a group at a time."""

import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score

import estimator_heads as eh

RNG = np.random.default_rng(0)
GROUPS, LABELS = RNG.integers(0, 40, 200), RNG.integers(0, 2, 200)
LOGITS, WEIGHTS = np.round(RNG.normal(LABELS), 1), RNG.integers(0, 4, 200)


def head_with(**options):
    return eh.BinaryClassHead("w", extra_metrics=[eh.metrics.GroupedAUC("user", **options)])


def update(head, metrics, ids, rows=slice(None)):
    features = {"user": ids[rows], "w": WEIGHTS[rows]}
    head.update_metrics(metrics, features, LOGITS[rows, None], LABELS[rows])


@pytest.mark.parametrize("ids", [GROUPS + 2**62, np.char.add("é", GROUPS.astype(str))])
def test_any_order_and_batching(ids):
    groups = [(group == GROUPS) & (WEIGHTS > 0) for group in range(40)]
    groups = [rows for rows in groups if len(set(LABELS[rows])) == 2]
    areas = [roc_auc_score(LABELS[g], LOGITS[g], sample_weight=WEIGHTS[g]) for g in groups]
    expected = np.average(areas, weights=[WEIGHTS[rows].sum() for rows in groups])
    head = head_with()
    metrics = head.metrics()
    for cuts in ([], [1, 1, 90]):
        for rows in np.split(RNG.permutation(200), cuts):
            update(head, metrics, ids, rows)
        assert float(metrics["grouped_auc"].result()) == pytest.approx(expected, abs=1e-6)
        metrics["grouped_auc"].reset_state()
        assert np.isnan(metrics["grouped_auc"].result())


@pytest.mark.parametrize("user", [-1, "ann"])
def test_rows_without_an_id_are_no_group(user):
    head, ids = head_with(), tf.ragged.constant([[user], [user], [], []])
    features, logits = {"user": ids, "w": np.ones(4)}, [[0.0], [1.0], [1.0], [0.0]]
    metrics = head.update_metrics(head.metrics(), features, logits, [0, 1, 0, 1])
    assert metrics["grouped_auc"].result() == 1


def test_what_it_cannot_do_is_refused():
    head = head_with(max_rows=100)
    with pytest.raises(ValueError, match="keeps at most 100 rows"):
        update(head, head.metrics(), GROUPS)
    with pytest.raises(ValueError, match="needs strings or integers in 'user', got floats"):
        update(head, head.metrics(), GROUPS * 1.0)
    metrics = head.metrics()
    with pytest.raises(ValueError, match="Evaluate without jit_compile"):
        tf.function(lambda: update(head, metrics, GROUPS), jit_compile=True)()
