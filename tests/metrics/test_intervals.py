"""Intervals, beside a jackknife in NumPy and the truth of seeded simulations."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats
from sklearn import metrics as sk

import estimator_heads as eh
from estimator_heads.metrics import jackknife
from tests import graphs
from tests.graphs import assert_close
from tests.heads.catalog import BINARY, CASES, every_metric
from tests.metrics.test_slices import Spread, measured
from tests.tpu import programs


def clicks(rows, seed=0, per_user=1):
    """Each user has a bias that the model does not know."""
    rng = np.random.default_rng(seed)
    users = np.arange(rows) // per_user + 10**6 * seed
    shared = rng.normal(size=(2, rows))[:, np.arange(rows) // per_user] * (per_user > 1)
    logits = rng.normal(-1, 1, rows) + shared[0]
    labels = rng.logistic(size=rows) < logits + 1.5 * shared[1]
    features = {"user": users, "city": np.int64(rng.integers(2, size=rows))}
    return features, np.float32(logits)[:, None], np.float32(labels)


def margin(measure, users):
    groups = jackknife.groups_of(tf.constant(users, tf.int64)).numpy()
    values = np.array([measure(groups != group) for group in range(20)])
    squares = (values - values.mean()) ** 2
    freedom = int(np.clip(3 * squares.sum() ** 2 / (squares**2).sum() - 2, 1, 19))
    return stats.t.ppf(0.975, freedom) * np.sqrt(squares.sum() * 19 / 20)


@pytest.mark.parametrize("cities", [2, 30])
def test_each_slice_has_the_jackknife_of_its_rows(cities):
    """With many slices, the groups' histograms are coarser."""
    features, logits, labels = batch = clicks(3000, per_user=5)
    options = {"slices": {"city": range(cities)}, "extra_metrics": [Spread()]}
    plain = measured(eh.BinaryClassHead(**options), batch)
    results = measured(eh.BinaryClassHead(intervals="user", **options), batch)
    np.testing.assert_allclose([results[key] for key in plain], list(plain.values()), 1e-5)
    measures = {
        "auc": lambda rows: sk.roc_auc_score(labels[rows], logits[rows]),
        "accuracy": lambda rows: np.mean(labels[rows] == (logits[rows, 0] > 0)),
        "spread": lambda rows: np.sum(logits[rows] ** 2) * 20 / 19,
    }
    for ending, inside in (("", True), ("/city=1", features["city"] == 1)):
        for name, measure in measures.items():
            key = name + ending
            expected = margin(lambda rows: measure(rows & inside), features["user"])  # noqa: B023
            found = results[key] - results[f"{key}/low"], results[f"{key}/high"] - results[key]
            np.testing.assert_allclose(found, expected, 0.02)


def lists(rows, seed=0, per_user=1):
    rng = np.random.default_rng(seed)
    skill = rng.normal(0.7, 0.7, rows)[np.arange(rows) // per_user, None]
    labels = np.float32(rng.integers(3, size=(rows, 5)))
    users = {"user": np.arange(rows) // per_user + 10**6 * seed}
    return users, np.float32(skill * labels + rng.normal(size=(rows, 5))), labels


@pytest.mark.slow
@pytest.mark.parametrize("per_user", [1, 10])
@pytest.mark.parametrize(
    ("make", "draw", "keys"),
    [
        (eh.BinaryClassHead, clicks, ["auc", "accuracy", "average_loss"]),
        (eh.RankingHead, lists, ["ndcg"]),
    ],
)
def test_95_of_100_cover_the_truth(make, draw, keys, per_user):
    truth = measured(make(), draw(1_000_000, 9999, per_user))
    head = make(intervals="user" if per_user > 1 else True)
    metrics = head.metrics()
    ends = tf.function(
        lambda: [[metrics[f"{k}/{e}"].result() for k in keys] for e in ("low", "high")]
    )
    covered = []
    for seed in range(1000):
        metrics[keys[0]].accumulator.reset()
        head.update_metrics(metrics, *draw(1000, seed, per_user))
        low, high = np.array(ends())
        covered.append(
            (low <= [truth[key] for key in keys]) & ([truth[key] for key in keys] <= high)
        )
    assert all(0.93 <= share <= 0.97 for share in np.mean(covered, 0)), np.mean(covered, 0)


@pytest.mark.parametrize(
    ("intervals", "rows", "per_user"), [(True, 12, 1), ("user", 1000, 100), ("user", 1000, 1000)]
)
def test_too_few_units_give_no_interval(intervals, rows, per_user):
    results = measured(eh.BinaryClassHead(intervals=intervals), clicks(rows, 1, per_user))
    assert np.isfinite(results["average_loss"])
    assert all(np.isnan(value) for key, value in results.items() if key.endswith(("low", "high")))


def test_a_result_that_never_varies_has_none():
    _, logits, _ = clicks(200)
    results = measured(eh.BinaryClassHead(intervals=True), ({}, logits, logits > 0))
    assert (results["accuracy"], np.isnan(results["accuracy/low"])) == (1, True)


@pytest.mark.parametrize("size", [1, 4])
def test_small_batches_fill_all_the_groups(size):
    (_, logits, labels), head = clicks(400), eh.BinaryClassHead(intervals=True)
    metrics = head.metrics()
    for start in range(0, 400, size):
        head.update_metrics(metrics, {}, logits[start : start + size], labels[start : start + size])
    losses = -special.log_expit(np.where(labels, 1, -1) * logits[:, 0])
    width = metrics["average_loss/high"].result() - metrics["average_loss/low"].result()
    assert 0.6 < width / (2 * 2.09 * stats.sem(losses)) < 1.5


def test_the_steps_of_a_sequence_are_one_unit():
    errors = np.float32(np.random.default_rng(0).normal(size=(100, 1, 1)))
    batch = {}, np.tile(errors, [1, 50, 1]), np.zeros((100, 50, 1))
    results = measured(eh.RegressionHead(intervals=True), batch)
    assert (
        0.6 < (results["prediction/mean/high"] - errors.mean()) / (2.09 * stats.sem(errors)) < 1.5
    )


def test_grouped_auc_takes_its_groups_for_units_and_may_weigh_them_equally():
    features, logits, labels = clicks(2000, per_user=8)
    users = features["user"] = np.sqrt(features["user"] * 40).astype(int)
    metric = eh.metrics.GroupedAUC("user", weighting="equal")
    head = eh.BinaryClassHead(intervals=True, extra_metrics=[metric])
    results = measured(head, (features, logits, labels))
    ids = np.array([each for each in set(users) if np.ptp(labels[users == each])])
    areas = np.array([sk.roc_auc_score(labels[users == i], logits[users == i]) for i in ids])
    assert_close(results["grouped_auc"], areas.mean())
    expected = areas.mean() + margin(lambda kept: areas[kept].mean(), ids)
    np.testing.assert_allclose(results["grouped_auc/high"], expected, 1e-4)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.id, marks=[pytest.mark.slow] * (case is not BINARY))
        for case in CASES
        if case.id != "multi_head"
    ],
)
def test_every_scalar_of_every_head_has_one(case):
    batch, extra = case.sample(150), every_metric(case)
    plain = measured(case.make(extra_metrics=extra), batch)
    results = measured(case.make(extra_metrics=extra, intervals=True), batch)
    scalars = [key for key, value in plain.items() if not np.ndim(value)]
    assert_close([results[key] for key in scalars], [plain[key] for key in scalars])
    assert all(f"{key}/{end}" in results for key in scalars for end in ("low", "high"))
    assert results["average_loss/low"] < results["average_loss"] < results["average_loss/high"]


@pytest.mark.filterwarnings("ignore:.*UNTRAINED")
@pytest.mark.parametrize(
    "route", ["towers", "session", pytest.param("jax", marks=pytest.mark.jax), "xla"]
)
def test_every_route_gives_one_devices(route, tmp_path):
    features, logits, labels = batch = clicks(400, per_user=4)
    head = eh.BinaryClassHead(intervals="user", slices={"city": [1]})
    expected = measured(head, batch)

    def model_fn(features, labels, mode, params):
        build = head.create_estimator_spec if route == "towers" else head.create_tpu_estimator_spec
        return build(features, mode, features["logits"], labels)

    def input_fn(params):
        rows = tf.data.Dataset.from_tensor_slices((features | {"logits": logits}, labels))
        return rows.batch(params.get("batch_size", 8), drop_remainder=True)

    if route == "xla":
        metrics = head.metrics()
        update = tf.function(lambda *x: head.update_metrics(metrics, *x) and 0, jit_compile=True)
        update(*batch)
        found = {key: metric.result().numpy() for key, metric in metrics.items()}
    elif route == "towers":
        towers = eh.replicate_model_fn(model_fn, devices=graphs.cpus(3))
        found = graphs.estimator(towers, tmp_path, {"a": 1}).evaluate(input_fn)
    else:
        found = programs.estimator(model_fn, tmp_path, engine=route).evaluate(input_fn, 50)
    np.testing.assert_allclose([found[key] for key in expected], list(expected.values()), 2e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"intervals": 0.95}, "intervals must be a bool or a feature's name, got 0.95"),
        ({"intervals": True, "slices": {"a": range(400)}}, "slices and intervals may take at most"),
    ],
)
def test_what_is_refused_when_the_head_is_made(options, message):
    with pytest.raises(ValueError, match=message):
        eh.BinaryClassHead(**options)


def test_a_unit_may_be_text_or_absent_but_no_float():
    features, logits, labels = clicks(300)
    head = eh.BinaryClassHead(intervals="user")
    for users in (features["user"].astype(str), np.full(300, "")):
        assert np.isfinite(measured(head, ({"user": users}, logits, labels))["auc/low"])
    with pytest.raises(ValueError, match="intervals needs strings or integers in 'user'"):
        measured(head, ({"user": logits}, logits, labels))
