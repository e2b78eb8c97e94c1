"""Thresholds and calibration, beside scikit-learn."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import special
from sklearn import linear_model
from sklearn import metrics as sk

import estimator_heads as eh
from estimator_heads.metrics import BestF1, PlattScaling, PrecisionAtRecall, RecallAtPrecision
from tests.graphs import assert_close
from tests.metrics.test_slices import measured

METRICS = [BestF1(), RecallAtPrecision(0.4), PrecisionAtRecall(0.8), PlattScaling()]


def sample(rows, centre=-2.0, spread=1.5, seed=0):
    rng = np.random.default_rng(seed)
    signal, weights = rng.normal(size=rows), np.float32(rng.uniform(0, 2, rows))
    labels = np.float32(rng.logistic(size=rows) < 2 * signal - 3)
    return {"w": weights}, np.float32(centre + spread * signal)[:, None], labels


@pytest.mark.parametrize("batch", [sample(60), sample(20_000), sample(5000, 3, 1)])
def test_they_are_scikit_learns(batch):
    (_, logits, labels), weights = batch, batch[0]["w"]
    results = measured(eh.BinaryClassHead("w", extra_metrics=METRICS), batch)
    precision, recall, _ = sk.precision_recall_curve(labels, logits, sample_weight=weights)
    best = {
        "best_f1": (sk.f1_score, np.max(2 * precision * recall / (precision + recall + 1e-30))),
        "recall_at_precision_0.4": (sk.recall_score, recall[precision >= 0.4].max()),
        "precision_at_recall_0.8": (sk.precision_score, precision[recall >= 0.8].max()),
    }
    for key, (score, expected) in best.items():
        assert results[key] == pytest.approx(expected, abs=5e-3)  # A few rows share a bin.
        head = eh.BinaryClassHead(prediction_threshold=results[f"{key}/threshold"])
        answers = head.predictions(logits)["class_ids"]
        assert score(labels, answers, sample_weight=weights) == pytest.approx(
            results[key], abs=1e-3
        )
    fit = linear_model.LogisticRegression(C=1e12, tol=1e-9).fit(np.float64(logits), labels, weights)
    found = results["platt/scale"], results["platt/shift"]
    np.testing.assert_allclose(found, [fit.coef_.item(), fit.intercept_.item()], 2e-3, 2e-3)


@pytest.mark.parametrize(
    ("logits", "labels", "undefined"),
    [
        ([0, 1, 2], [0, 0, 0], "best_f1 best_f1/threshold platt/scale"),
        ([0, 1, 2], [0, 1, 1], "platt/scale platt/shift"),
        ([1, 1, 1, 1], [0, 0, 0, 1], "platt/scale recall_at_precision_0.4/threshold"),
    ],
)
def test_what_has_no_answer_is_nan(logits, labels, undefined):
    batch = {}, np.float32(logits)[:, None], labels
    results = measured(eh.BinaryClassHead(extra_metrics=METRICS), batch)
    assert np.isnan([results[key] for key in undefined.split()]).all()


def test_each_task_has_its_own():
    tasks = {"a": sample(500), "b": sample(500, 0, 1, seed=1)}
    logits, labels = (np.column_stack([task[i] for task in tasks.values()]) for i in (1, 2))
    results = measured(
        eh.MultiTaskBinaryHead(list(tasks), extra_metrics=METRICS), ({}, logits, labels)
    )
    for name, batch in tasks.items():
        alone = measured(eh.BinaryClassHead(extra_metrics=METRICS), batch)
        for key in ("best_f1", "best_f1/threshold", "platt/shift", "precision_at_recall_0.8"):
            assert_close(results[f"{key}/{name}"], alone[key])


@pytest.mark.parametrize("tasks", [None, ["a", "b"]])
def test_a_head_applies_them_to_all_but_its_loss(tasks):
    _, logits, labels = sample(400)
    logits, labels = (each.reshape(-1, len(tasks or "1")) for each in (logits, labels))
    scale, shift, threshold = np.array([[2, 0.5], [1, -1], [0.3, 0.1]])[:, : logits.shape[1]]
    make = (lambda **x: eh.MultiTaskBinaryHead(tasks, **x)) if tasks else eh.BinaryClassHead
    given = dict(zip(tasks, threshold, strict=True)) if tasks else tf.constant(0.3)
    head = make(
        calibration=(scale, shift),
        prediction_threshold=given,
        extra_metrics=[eh.metrics.F1("micro" if tasks else "macro")],
    )
    chances = special.expit(scale * logits + shift)
    predictions, results = head.predictions(logits), measured(head, ({}, logits, labels))
    assert_close(predictions["probabilities"][:, -logits.shape[1] :], chances)
    np.testing.assert_array_equal(predictions["class_ids"], chances > threshold)
    assert_close(results["accuracy"], np.mean(labels == (chances > threshold)))
    assert_close(results["average_loss"], sk.log_loss(labels.ravel(), chances.ravel()))
    average = "micro" if tasks else "macro"
    assert_close(
        results[f"f1/{average}"], sk.f1_score(labels, chances > threshold, average=average)
    )
    assert_close(head.loss(labels, logits), make().loss(labels, logits))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": 2.0}, r"calibration, as \(scale, shift\), must be a list"),
        ({"calibration": (np.nan, 0)}, "the scale of calibration must be finite and above 0"),
        ({"prediction_threshold": 1}, "strictly between 0 and 1, got 1"),
        ({"prediction_threshold": [0.5]}, "must have 2 entries"),
        ({"prediction_threshold": {"a": 0.5}}, r"must have the keys \['a', 'b'\]"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        eh.MultiTaskBinaryHead(["a", "b"], **options)
