"""Metrics that declare the features they read, and which heads they suit."""

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.graphs import assert_close, v1

LOGITS = np.array([[1], [2], [3], [4], [5]], np.float32)
FEATURES = {
    "x": LOGITS,
    "w": np.array([1, 0, 2, 1, 1], np.float32),
    "price": np.array([10, np.nan, 30, 40, 50]),
    "city": np.array(["Oslo", "Oslo", "Rome", "Oslo", "Rome"]),
}
EXPECTED = {"revenue": 10 + 2 * 90 + 160 + 250, "in_oslo": 2}


class Revenue(eh.metrics.Metric):
    name = "revenue"
    required_features = ("price",)
    higher_is_better = True

    def sums(self, batch):
        return {"total": batch.total(batch.features["price"] * batch.predictions)}

    def result(self, sums):
        return sums["total"]


class InOslo(Revenue):
    name = "in_oslo"
    required_features = ("city",)

    def sums(self, batch):
        return {"total": batch.total(tf.equal(batch.features["city"], "Oslo"))}


def weighted_head(metrics=None, **options):
    metrics = metrics or [Revenue(), InOslo()]
    return eh.RegressionHead(weight_column="w", extra_metrics=metrics, **options)


def results(head, features, logits=LOGITS, wrap=lambda function: function):
    metrics = head.metrics()

    def update(features):
        head.update_metrics(metrics, features, logits, logits)

    wrap(update)(features)
    return {key: metrics[key].result() for key in EXPECTED if key in metrics}


@pytest.mark.parametrize("loss_fn", [None, lambda labels, logits: labels - logits])
@pytest.mark.parametrize("wrap", [lambda function: function, tf.function], ids=["eager", "traced"])
def test_a_metric_reads_its_features(wrap, loss_fn):
    assert_close(results(weighted_head(loss_fn=loss_fn), FEATURES, wrap=wrap), EXPECTED)


def test_under_xla_numbers_work_and_strings_are_refused():
    def compiled(update):
        return lambda features: tf.function(lambda: update(features), jit_compile=True)()

    found = results(weighted_head([Revenue()]), FEATURES, wrap=compiled)
    assert_close(found["revenue"], EXPECTED["revenue"])
    with pytest.raises(ValueError, match="no strings, so the required feature 'city'"):
        results(weighted_head(), FEATURES, wrap=compiled)


@pytest.mark.parametrize("how", ["plain", "towers", "tpu spec"])
def test_in_an_estimator(how, tmp_path):
    def model_fn(features, labels, mode):
        logits = features["x"] + v1.get_variable("b", [], initializer=v1.zeros_initializer)
        if how != "tpu spec":
            return weighted_head().create_estimator_spec(features, mode, logits, labels)
        spec = weighted_head().create_tpu_estimator_spec(features, mode, logits, labels)
        return spec.as_estimator_spec()

    if how == "towers":
        model_fn = eh.replicate_model_fn(model_fn, devices=graphs.cpus(2))
    found = graphs.estimator(model_fn, tmp_path).evaluate(graphs.batches(FEATURES, LOGITS), steps=1)
    assert_close({key: found[key] for key in EXPECTED}, EXPECTED)


def test_a_sequence_has_a_value_for_each_step_or_one_for_all():
    head = eh.SequentialHeadWrapper(eh.RegressionHead(extra_metrics=[Revenue(), InOslo()]), "mask")
    prices = tf.ragged.constant([[10.0, 20.0], [30.0]])
    features = {"mask": [[1, 1], [1, 0]], "price": prices, "city": ["Oslo", "Rome"]}
    found = results(head, features, LOGITS[:4].reshape(2, 2, 1))
    assert_close(found, {"revenue": 10 + 40 + 90, "in_oslo": 2})


def test_only_the_metrics_need_them():
    head, features = weighted_head(), {"w": FEATURES["w"]}
    assert head.loss(LOGITS, LOGITS, features) == 0
    with pytest.raises(ValueError, match="features must hold the required feature 'price'"):
        results(head, features)
    with pytest.raises(ValueError, match="feature 'price' must have the leading axes"):
        results(head, FEATURES | {"price": np.ones(4)})


@pytest.mark.parametrize("method", ["why_unsuitable", "objection"])
def test_a_metric_refuses_a_head_under_either_name(method):
    def reason(self, task):
        return getattr(eh.metrics.F1, method)(self, task) or "needs luck"

    metric = type("Picky", (eh.metrics.F1,), {method: reason})()
    with pytest.raises(ValueError, match="Picky needs luck"):
        eh.MultiClassHead(3, extra_metrics=[metric])
    with pytest.raises(ValueError, match="Picky is for binary"):
        eh.RegressionHead(extra_metrics=[metric])


def test_each_key_has_its_metric_s_direction():
    metrics = eh.MultiTaskBinaryHead(["a"], name="n").metrics([0.0]) | weighted_head().metrics()
    expected = {"auc/a/n": True, "accuracy/a/n": True, "average_loss/a/n": False, "revenue": True}
    expected |= {"regularization_loss/n": False, "label/mean": None}
    assert {key: metrics[key].higher_is_better for key in expected} == expected
