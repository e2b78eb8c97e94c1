import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.graphs import assert_close, v1
from tests.heads.own_heads import BASES, absolute_error_head
from tests.stacks import KERAS_3_6_OR_7


def pair():
    return eh.MultiHead([eh.RegressionHead(name="a"), eh.BinaryClassHead(name="b")])


def test_eager_metrics_remember_every_batch():
    head = pair()
    metrics = head.metrics()
    for error in (1, 3):
        head.update_metrics(metrics, {}, {"a": [[0]], "b": [[0]]}, {"a": [error], "b": [1]})
    assert metrics["average_loss/a"].result() == metrics["loss/a"].result() == 5


def test_keys_choose_predictions():
    assert list(pair().predictions([[0, 0]], [("a", "predictions"), "logistic"])) == [
        ("a", "predictions"),
        ("b", "logistic"),
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eh.MultiHead([eh.RegressionHead(name="a")] * 2), "distinct, got 'a' 2 times"),
        (lambda: eh.MultiHead([eh.RegressionHead()]), "names of the heads .* got None"),
        (lambda: eh.MultiHead([]), "number of heads"),
        (lambda: eh.MultiHead([eh.RegressionHead]), "must be Head objects"),
        (lambda: eh.MultiHead([eh.RegressionHead(name="a")], [1, 2]), "head_weights must have 1"),
        (lambda: pair().loss({"a": [0]}, [[0, 0]]), r"labels must be a dict .* got \['a'\]"),
        (lambda: pair().predictions([[0]]), "logits must have shape"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=f"MultiHead.*{message}"):
        call()


def model_with(own, method="create_estimator_spec"):
    def model_fn(features, labels, mode, params):
        head = eh.MultiHead([own, eh.RegressionHead(name="ours")])
        logits = features["x"] * v1.get_variable("w", [2], initializer=v1.zeros_initializer)
        sgd = v1.train.GradientDescentOptimizer(0.01)
        return getattr(head, method)(features, mode, logits, labels, sgd)

    return model_fn


X = np.array([[1], [2], [3]], np.float32)


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("towers", [1, 2])
def test_a_head_in_the_style_of_tf_estimator(base, towers, tmp_path):
    own = absolute_error_head(base)
    data = graphs.batches({"x": X}, {"own": 2 * X, "ours": 2 * X})
    model_fn = eh.replicate_model_fn(model_with(own), devices=graphs.cpus(towers))
    model = graphs.estimator(model_fn, tmp_path).train(data, steps=1)
    assert_close(model.get_variable_value("w"), [0.02, 0.186667])
    if KERAS_3_6_OR_7 and towers > 1:
        with pytest.raises(ValueError, match="which the towers share"):
            model.evaluate(data, steps=2)
        return
    results = model.evaluate(data, steps=2)
    assert_close([results["error/own"], results["loss/own"]], [3.96, 3.96])
    assert_close(next(model.predict(data))["own", "value"], [0.02])


@pytest.mark.estimator
def test_such_a_head_builds_for_a_tpu():
    def input_fn(params):
        rows = np.ones((params["batch_size"], 1), np.float32)
        return graphs.batches({"x": rows}, {"own": rows, "ours": rows})()

    own = absolute_error_head("theirs")
    report = eh.check_tpu(model_with(own, "create_tpu_estimator_spec"), input_fn)
    assert report.ok, str(report)


@pytest.mark.parametrize("convert", [lambda rows: rows, lambda rows: rows.to_sparse()])
def test_sequences_take_ragged_and_sparse_labels_and_weights(convert):
    head = eh.SequentialHeadWrapper(eh.RegressionHead(weight_column="w"), "mask")
    labels, weights = (convert(tf.ragged.constant(x)) for x in ([[1.0, 2], [3]], [[1.0, 1], [2]]))
    features = {"mask": tf.sequence_mask([2, 1], 3), "w": weights}
    assert_close(head.loss(tf.zeros([2, 3, 1]), labels, features), (1 + 4 + 18) / 3)
