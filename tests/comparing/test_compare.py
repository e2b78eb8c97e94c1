"""`compare`, beside scikit-learn and seeded simulations."""

import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics as sk

import estimator_heads as eh
from tests.graphs import assert_close, v1
from tests.heads.catalog import CASES
from tests.metrics.test_intervals import margin
from tests.metrics.test_slices import measured

layers = tf.keras.layers


def table(rows, seed=0):
    """`good` knows more than `poor`, and as much as `twin`. In city 1 all know nothing."""
    rng = np.random.default_rng(seed)
    signal, city = rng.normal(size=rows), rng.integers(2, size=rows)
    noises = {"poor": 2, "good": 0.5, "twin": 0.5}
    features = {
        key: np.float32(signal + rng.normal(0, x, rows))[:, None] for key, x in noises.items()
    }
    labels = rng.logistic(size=rows) < 2 * signal * (city == 0)
    return features | {"city": city, "user": np.arange(rows) // 3 + seed * rows}, np.float32(labels)


def shuffling(batch):
    return lambda: tf.data.Dataset.from_tensor_slices(batch).shuffle(9999).batch(500)


def keras_model(column, head=None):
    given = {column: tf.keras.Input([1], name=column)}
    body = tf.keras.Model(given, layers.Dense(1, kernel_initializer="ones")(given[column]))
    return eh.training.HeadModel(body, head or eh.BinaryClassHead())


def estimator(logits_of, directory, batch, head=None):
    def model_fn(features, labels, mode):
        if mode == eh.ModeKeys.TRAIN:
            step = v1.train.get_global_step().assign_add(1)
            return eh.EstimatorSpec(mode, loss=tf.constant(0.0), train_op=step)
        return (head or eh.BinaryClassHead()).create_estimator_spec(
            features, mode, logits_of(features)
        )

    return eh.Estimator(model_fn, directory).train(shuffling(batch), steps=1)


def model_of(kind, column, directory, batch):
    if kind.startswith("keras"):
        model = keras_model(column)
    else:
        model = estimator(lambda features: features[column], directory / column, batch)
    if kind.endswith("parsing"):
        spec = {column: tf.io.FixedLenFeature([1], tf.float32)}
        receiver = eh.export.build_parsing_serving_input_receiver_fn(spec)
    elif kind.endswith("raw"):
        receiver = eh.export.build_raw_serving_input_receiver_fn({column: tf.TensorSpec([None, 1])})
    else:
        return model
    model.export_saved_model(directory / f"{column} export", receiver)
    return directory / f"{column} export"


@pytest.mark.parametrize(
    "kinds", [("estimator", "estimator"), ("keras", "parsing"), ("raw", "keras parsing")]
)
def test_differences_are_paired_although_the_input_shuffles(kinds, tmp_path):
    features, labels = batch = table(3000)
    old, new = (
        model_of(*each, tmp_path, batch) for each in zip(kinds, ("poor", "good"), strict=True)
    )
    found = eh.compare(
        old, new, shuffling(batch), eh.BinaryClassHead(slices={"city": [0, 1]}), "user"
    )

    def gain(rows):
        return np.subtract(
            *(sk.roc_auc_score(labels[rows], features[k][rows]) for k in ("good", "poor"))
        )

    auc, everywhere = found["auc"], np.ones(3000, bool)
    assert auc.old == pytest.approx(sk.roc_auc_score(labels, features["poor"]), abs=1e-4)
    assert auc.difference == pytest.approx(gain(everywhere), abs=1e-4)
    assert auc.high - auc.difference == pytest.approx(margin(gain, features["user"]), rel=0.01)
    verdicts = [found[key].verdict for key in ("auc/city=0", "auc/city=1", "average_loss")]
    assert verdicts == ["better", "", "better"]
    assert "label/mean" not in found
    (line,) = (line for line in str(found).splitlines() if line.startswith("auc/city=0 "))
    assert line.endswith("better")
    assert found.to_dataframe().loc["auc", "low"] == auc.low
    assert eh.plots.draw(found).axes[0].get_title() == "auc by city"


@pytest.mark.slow
def test_of_equal_models_one_comparison_in_twenty_is_marked():
    old, new = keras_model("good"), keras_model("twin")
    features, labels = table(200 * 300)
    head = eh.BinaryClassHead(auc_thresholds=200, slices={"run": range(200)})
    found = eh.compare(
        old, new, shuffling((features | {"run": np.arange(60_000) % 200}, labels)), head
    )
    keys = [f"{key}/run={run}" for key in ("auc", "average_loss", "accuracy") for run in range(200)]
    assert 0.025 < np.mean([bool(found[key].verdict) for key in keys]) < 0.075


def test_a_models_calibration_counts_once():
    batch, head = table(600), eh.BinaryClassHead(calibration=(0.5, 0.1))
    found = eh.compare(keras_model("good"), keras_model("good", head), shuffling(batch), head)
    features, labels = batch
    assert_close(
        found["average_loss"].new, measured(head, ({}, features["good"], labels))["average_loss"]
    )
    same = eh.compare(keras_model("good"), keras_model("good"), shuffling(batch), head)["auc"]
    assert same[2:] == (0, 0, 0, "")


@pytest.mark.slow
@pytest.mark.parametrize("case", [c for c in CASES if c.id != "sampled"], ids=lambda c: c.id)
def test_every_head(case, tmp_path):
    features, logits, labels = sample = case.sample(90)
    batch = features | {"logits": logits}, labels
    old = estimator(lambda features: features["logits"], tmp_path / "a", batch, case.make())
    new = estimator(lambda features: features["logits"] / 2, tmp_path / "b", batch, case.make())
    found = eh.compare(old, new, lambda: tf.data.Dataset.from_tensors(batch), case.make())
    for key, expected in case.average_losses(sample).items():
        assert_close(found[key].old, expected)
        assert found[key].low < found[key].difference < found[key].high


def test_what_is_refused(tmp_path):
    batch, model, head = table(10), keras_model("good"), eh.BinaryClassHead()
    untrained = eh.Estimator(lambda features, mode: None, tmp_path)
    with pytest.raises(ValueError, match="old must have a checkpoint"):
        eh.compare(untrained, model, shuffling(batch), head)
    with pytest.raises(ValueError, match=r"repeats forever\. Pass steps"):
        eh.compare(model, model, lambda: shuffling(batch)().repeat(), head)
    with pytest.raises(ValueError, match="must predict 'logits' for BinaryClassHead"):
        eh.compare(keras_model("good", eh.RegressionHead()), model, shuffling(batch), head)
    with pytest.raises(ValueError, match="features must hold the required feature 'id'"):
        eh.compare(model, model, shuffling(batch), head, "id")


def test_what_would_mislead_is_named(tmp_path):
    batch, head = table(300), eh.BinaryClassHead()
    eager = keras_model("good", eh.BinaryClassHead(prediction_threshold=0.1))
    with pytest.warns(RuntimeWarning, match="follow the head's prediction_threshold"):
        eh.compare(keras_model("good"), eager, shuffling(batch), head)
    tasks = keras_model("good", eh.MultiTaskBinaryHead(["a"]))
    with pytest.raises(ValueError, match=r"old must have the head's columns \('b',\)"):
        eh.compare(tasks, tasks, shuffling(batch), eh.MultiTaskBinaryHead(["b"]))


def test_coarse_bins_mark_no_difference_between_equal_orders():
    features, labels = table(3000)
    batch = features | {"part": np.arange(3000) % 30}, labels
    shifted = keras_model("good", eh.BinaryClassHead(calibration=(1, -2.3)))
    head = eh.BinaryClassHead(slices={"part": range(30)})
    found = eh.compare(keras_model("good"), shifted, shuffling(batch), head)
    assert sum(bool(each.verdict) for key, each in found.items() if key.startswith("auc")) == 0


def test_a_corpus_is_one_models_and_is_left_out(tmp_path):
    batch = {"x": np.float32(np.random.default_rng(0).normal(size=(40, 4)))}, np.arange(40)
    head = eh.RetrievalHead(2, extra_metrics=[eh.metrics.CorpusRecall(np.ones((40, 2)))])
    model = estimator(lambda features: features["x"], tmp_path, batch, head)
    with pytest.warns(RuntimeWarning, match="CorpusRecall is left out"):
        found = eh.compare(model, model, shuffling(batch), head)
    assert ("recall@1" in found, "corpus_recall@100" in found) == (True, False)
