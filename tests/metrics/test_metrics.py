"""Every metric against scikit-learn, weighted, over uneven batches."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import special
from sklearn import metrics as sk

import estimator_heads as eh
from tests.graphs import assert_close, cut_at_run_time

m = eh.metrics
ROWS = 300


def measure(head, labels, logits, weights=None, jit=None):
    metrics = head.metrics()
    update = lambda *batch: head.update_metrics(metrics, *batch) and None  # noqa: E731
    update = jit(update) if jit else update
    labels, logits = np.asarray(labels), np.asarray(logits, np.float32)
    weights = np.ones(len(logits)) if weights is None else weights
    for rows in np.split(np.arange(len(logits)), [len(logits) // 3]):
        update({"w": weights[rows]}, logits[rows], labels[rows])
    return {key: metric.result().numpy() for key, metric in metrics.items()}


def check(got, expected, tolerance=1e-5):
    assert_close({key: got[key] for key in expected}, expected, tolerance)


def draw(columns, seed=0):
    rng = np.random.default_rng(seed)
    return rng, rng.normal(size=(ROWS, columns)).astype(np.float32), rng.uniform(0, 2, ROWS)


def calibration_error(claimed, observed, weights):
    bins = np.ceil(claimed * 10).astype(int)
    return np.abs(np.bincount(bins, weights * (claimed - observed))).sum() / weights.sum()


def f1_scores(labels, predicted, w, averages=("macro", "micro", "weighted")):
    return {f"f1/{a}": sk.f1_score(labels, predicted, average=a, sample_weight=w) for a in averages}


F1S = [m.F1("macro"), m.F1("micro"), m.F1("weighted")]
every_way = pytest.mark.parametrize(
    "jit",
    [
        pytest.param(None, id="eager"),
        pytest.param(tf.function(jit_compile=True), id="xla"),
        pytest.param(
            cut_at_run_time, id="cut", marks=[pytest.mark.run_time_sizes, pytest.mark.slow]
        ),
    ],
)


@every_way
def test_binary(jit):
    rng, logits, w = draw(1)
    p = special.expit(logits[:, 0])
    y = rng.random(ROWS) < p
    extra = [*F1S, m.F1("binary"), m.ConfusionMatrix(), m.AveragePrecision(), m.CalibrationError()]
    got = measure(eh.BinaryClassHead("w", [0.3], extra_metrics=extra), y, logits, w, jit)
    for suffix, threshold in [("", 0.5), ("/positive_threshold_0.3", 0.3)]:
        scorers = {
            "accuracy": sk.accuracy_score,
            "precision": sk.precision_score,
            "recall": sk.recall_score,
        }
        check(got, {k + suffix: f(y, p > threshold, sample_weight=w) for k, f in scorers.items()})
    check(got, f1_scores(y, p > 0.5, w, ("macro", "micro", "weighted", "binary")))
    check(got, {"confusion_matrix": sk.confusion_matrix(y, p > 0.5, sample_weight=w)})
    check(got, {"calibration_error": calibration_error(p, y, w)})
    check(got, {"auc": sk.roc_auc_score(y, p, sample_weight=w)}, 1e-4)
    check(got, {"average_precision": sk.average_precision_score(y, p, sample_weight=w)}, 1e-4)


@every_way
@pytest.mark.parametrize("one_hot", [False, True])
def test_multi_class(jit, one_hot):
    rng, logits, w = draw(5)
    logits = np.round(logits * 2) / 2  # With ties.
    y, best, p = rng.integers(0, 5, ROWS), logits.argmax(1), special.softmax(logits, 1)
    extra = [*F1S, m.TopKAccuracy(2), m.ConfusionMatrix(), m.CalibrationError(), m.PerClassRecall()]
    head = eh.MultiClassHead(5, "w", extra_metrics=extra)
    got = measure(head, np.eye(5)[y] if one_hot else y, logits, w, jit)
    check(got, f1_scores(y, best, w))
    check(got, {"accuracy": sk.accuracy_score(y, best, sample_weight=w)})
    check(got, {"top_2_accuracy": sk.top_k_accuracy_score(y, logits, k=2, sample_weight=w)})
    check(got, {"confusion_matrix": sk.confusion_matrix(y, best, sample_weight=w)})
    check(got, {"calibration_error": calibration_error(p.max(1), y == best, w)})
    check(got, {"recall/class3": sk.recall_score(y, best, average=None, sample_weight=w)[3]})


@every_way
def test_multi_label(jit):
    rng, logits, w = draw(3)
    y = rng.random(logits.shape) < special.expit(logits)
    extra = [*F1S, m.PerClassPrecision(), m.PerClassRecall(), m.MacroAUC()]
    extra += [m.AveragePrecision(), m.AveragePrecision("macro")]
    head = eh.MultiLabelHead(3, "w", label_vocabulary=list("abc"), extra_metrics=extra)
    got = measure(head, y, logits, w, jit)
    check(got, f1_scores(y, logits > 0, w))
    for name, score in [("precision", sk.precision_score), ("recall", sk.recall_score)]:
        values = score(y, logits > 0, average=None, sample_weight=w)
        check(got, {f"{name}/{word}": value for word, value in zip("abc", values, strict=True)})
    for name, score in [
        ("auc", sk.roc_auc_score),
        ("average_precision", sk.average_precision_score),
    ]:
        check(got, {name: score(y, logits, average="micro", sample_weight=w)}, 1e-4)
        check(got, {f"{name}/macro": score(y, logits, average="macro", sample_weight=w)}, 1e-4)


@every_way
def test_normalized_entropy_and_calibration_ratio(jit):
    rng, logits, w = draw(3)
    y = np.float32(rng.random(logits.shape) < special.expit(logits - 1))
    y[:, 2], p, extra = 0, special.expit(logits), [m.NormalizedEntropy(), m.CalibrationRatio()]

    def expected(i):
        rate = np.average(y[:, i], weights=w)
        losses = [sk.log_loss(y[:, i], q, sample_weight=w) for q in (p[:, i], [rate] * ROWS)]
        return np.array([losses[0] / losses[1], np.average(p[:, i], weights=w) / rate])

    keys = [metric.name for metric in extra]
    head = eh.BinaryClassHead("w", label_smoothing=0.2, class_weights=[1, 3], extra_metrics=extra)
    got = measure(head, y[:, :1], logits[:, :1], w, jit)
    assert_close([got[key] for key in keys], expected(0))
    head = eh.MultiTaskBinaryHead(list("abc"), weight_column="w", extra_metrics=extra)
    got = measure(head, y, logits, w, jit)
    assert_close([got[f"{key}/b"] for key in keys], expected(1))
    assert_close([got[key] for key in keys], (expected(0) + expected(1)) / 2)
    assert np.isnan([got[f"{key}/c"] for key in keys]).all()


@pytest.mark.parametrize("tasks", [4, 600])
def test_multi_task_means_skip_undefined_tasks(tasks):
    rng, logits, _ = draw(tasks)
    y = (rng.random(logits.shape) < special.expit(logits)).astype(float)
    w = rng.random(y.shape) < 0.7
    w[:, 0], y[:, 1] = False, 1
    head = eh.MultiTaskBinaryHead([f"t{i}" for i in range(tasks)], weight_column="w")
    got = measure(head, np.where(w, y, np.nan), logits, w)
    aucs = [sk.roc_auc_score(y[w[:, i], i], logits[w[:, i], i]) for i in range(2, tasks)]
    accuracies = [np.mean((y[:, i] == (logits[:, i] > 0))[w[:, i]]) for i in range(1, tasks)]
    assert np.isnan([got["auc/t0"], got["auc/t1"], got["accuracy/t0"]]).all()
    check(got, {"auc/t2": aucs[0], "auc/t3": aucs[1], "auc": np.mean(aucs)}, 2.5e-4)
    check(got, {"accuracy/t1": accuracies[0], "accuracy": np.mean(accuracies)})


@every_way
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e6, 10), (1e12, 1e9)])
def test_regression_on_large_values(jit, offset, scale):
    rng, noise, w = draw(2)
    y = (offset + scale * rng.normal(size=noise.shape)).astype(np.float32).astype(float)
    p = (y + scale * noise / 2).astype(np.float32).astype(float)
    got = measure(
        eh.RegressionHead(2, "w", extra_metrics=[m.MAE(), m.RMSE(), m.R2()]), y, p, w, jit
    )
    check(got, {"mae": sk.mean_absolute_error(y, p, sample_weight=w)})
    check(got, {"rmse": sk.mean_squared_error(y, p, sample_weight=w) ** 0.5})
    check(got, {"r2": sk.r2_score(y, p, sample_weight=w)})


def test_r2_of_constant_labels_is_nan():
    _, logits, w = draw(1)
    assert np.isnan(
        measure(eh.RegressionHead(1, "w", extra_metrics=[m.R2()]), [0.3] * ROWS, logits, w)["r2"]
    )


@every_way
def test_coverage_and_rank_error(jit):
    rng, logits, w = draw(2)
    y = rng.integers(0, 3, ROWS)
    got = measure(eh.QuantileRegressionHead([0.1, 0.9], weight_column="w"), y, logits, w, jit)
    check(got, {"coverage/0.9": np.average(y <= logits[:, 1], weights=w)})
    first, second = special.expit(logits).T
    best = np.argmax([1 - first, first * (1 - second), first * second], 0)
    got = measure(eh.OrdinalHead(3, weight_column="w"), y, logits, w, jit)
    check(
        got,
        {"mae": np.average(abs(y - best), weights=w), "accuracy": np.average(y == best, weights=w)},
    )


@pytest.mark.parametrize(
    ("share", "centre", "spread"),
    [
        (0.5, 0, 1),
        (0.5, 0, 1e-4),
        (0.5, 0, 300),
        (1e-2, -4.6, 1),
        (1e-4, -9.2, 1),
        (1e-4, -9.2, 0.2),
    ],
)
def test_auc_at_any_imbalance_and_scale(share, centre, spread):
    rng = np.random.default_rng(0)
    y = rng.random(300_000) < share
    logits = (centre + spread * (rng.normal(size=y.size) + 0.5 * y)).astype(np.float32)
    got = measure(eh.BinaryClassHead(), y, logits[:, None])
    assert abs(got["auc"] - sk.roc_auc_score(y, logits)) < 5e-4
    assert abs(got["auc_precision_recall"] - sk.average_precision_score(y, logits)) < 5e-4


@pytest.mark.parametrize(
    ("head", "labels", "logits", "expected"),
    [
        (eh.BinaryClassHead(), [0, 0, 1, 1], [[-9], [-8], [-7], [-6]], {"auc": 1}),
        (eh.BinaryClassHead(), [0.9, 0.1], [[2], [-2]], {"auc": 0.9, "accuracy": 0.9}),
        (
            eh.BinaryClassHead(extra_metrics=[m.AveragePrecision()]),
            [0, 0, 1, 1],
            special.logit([[0.1], [0.4], [0.35], [0.8]]),
            {"average_precision": 5 / 6},
        ),
        (
            eh.MultiClassHead(3, extra_metrics=[m.TopKAccuracy(2), m.F1(), m.ConfusionMatrix()]),
            [0, 1, 1, 0],
            [[3, 2, 1], [3, 2, 1], [1, 3, 2], [1, 2, 3]],
            {
                "top_2_accuracy": 0.75,
                "f1/macro": 0.388889,
                "confusion_matrix": [[1, 0, 1], [1, 1, 0], [0, 0, 0]],
            },
        ),
    ],
)
def test_small_cases(head, labels, logits, expected):
    check(measure(head, labels, logits), expected)


@pytest.mark.parametrize(("label", "keys"), [(1, ["auc"]), (0, ["auc", "auc_precision_recall"])])
def test_an_area_is_undefined_with_one_class(label, keys):
    got = measure(eh.BinaryClassHead(), [label, label], [[0], [1]])
    assert np.isnan([got[key] for key in keys]).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: eh.RegressionHead(extra_metrics=[m.F1()]), "F1 is for binary.*not regression"),
        (lambda: eh.BinaryClassHead(extra_metrics=[m.R2()]), "R2 is for regression heads"),
        (lambda: eh.MultiClassHead(100_000, extra_metrics=[m.ConfusionMatrix()]), "at most 2,048"),
        (lambda: eh.MultiLabelHead(5000, extra_metrics=[m.MacroAUC()]), "at most 4,096"),
        (lambda: eh.MultiClassHead(3, extra_metrics=[m.TopKAccuracy(4)]), "k <= 3"),
        (lambda: eh.MultiClassHead(3, extra_metrics=[m.F1(), m.F1()]), "distinct"),
        (lambda: eh.MultiClassHead(3, extra_metrics=[m.F1]), "eh.metrics objects"),
        (lambda: m.F1("samples"), "average must be one of"),
        (lambda: m.TopKAccuracy(0), "k must be an integer of at least 1, got 0"),
    ],
)
def test_metrics_that_do_not_fit_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
