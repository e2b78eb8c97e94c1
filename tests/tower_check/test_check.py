import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.graphs import v1

layers = tf.keras.layers
X = np.random.default_rng(0).normal(size=(7, 3)).astype(np.float32)


def input_fn():
    rows = tf.data.Dataset.from_tensor_slices(({"x": X, "ids": tf.sparse.eye(7)}, X[:, :1]))
    return rows.shuffle(7).batch(7)


def in_batch_softmax(join):
    def loss_fn(labels, logits):
        scores = join(logits) @ tf.transpose(join(labels))
        return -tf.linalg.diag_part(tf.nn.log_softmax(scores))[:, None]

    return loss_fn


def model_of(middle=lambda x, training: x, loss_fn=None):
    def model_fn(features, labels, mode):
        hidden = middle(layers.Dense(4)(features["x"]), training=mode == eh.ModeKeys.TRAIN)
        adam = tf.keras.optimizers.Adam(0.1)
        head = eh.RegressionHead(loss_fn=loss_fn)
        return head.create_estimator_spec(features, mode, layers.Dense(1)(hidden), labels, adam)

    return model_fn


def regularizing(x, training):
    return layers.Dropout(0.5)(layers.BatchNormalization()(x, training=training), training=training)


def faults(report):
    return {each.mode: each.cause for each in report.differences if not each.expected}


def test_a_sound_model_has_no_difference():
    report = eh.check_towers(model_of(loss_fn=in_batch_softmax(eh.whole_batch)), input_fn)
    assert report.ok
    assert report.differences == ()


def test_dropout_and_batch_norm_are_expected():
    report = eh.check_towers(model_of(regularizing), input_fn)
    assert report.ok, report
    assert "Batch norm" in str(report)
    assert "dropout" in str(report)


@pytest.mark.slow
def test_they_hide_no_fault_in_the_loss():
    report = eh.check_towers(model_of(regularizing, in_batch_softmax(tf.identity)), input_fn)
    assert not report.ok
    assert faults(report).keys() == {"train", "eval"}
    assert "The loss's rows see each other" in faults(report)["train"]


@pytest.mark.slow
def test_rows_that_see_each_other_in_the_model_are_found():
    report = eh.check_towers(model_of(lambda x, training: tf.cumsum(x)), input_fn, towers=3)
    assert "The model's rows see each other" in faults(report)["infer"]


def test_a_refusal_is_a_fault_and_a_missing_mode_is_none():
    def model_fn(features, labels, mode):
        loss = tf.reduce_mean((layers.Dense(1)(features["x"]) - labels) ** 2)
        step = v1.train.GradientDescentOptimizer(0.1).minimize(loss, v1.train.get_global_step())
        return eh.EstimatorSpec(mode, loss=loss, train_op=step)

    report = eh.check_towers(model_fn, input_fn)
    assert list(faults(report)) == ["train"]
    assert "TowerOptimizer" in str(report)


def test_a_batch_too_small_to_split_is_refused():
    with pytest.raises(ValueError, match="first batch must be an integer of at least 2, got 1"):
        eh.check_towers(model_of(), graphs.batches({"x": X[:1]}, X[:1, :1]))


def test_an_infinite_prediction_excuses_no_other_difference():
    def model_fn(features, labels, mode):
        spec = model_of()(features, labels, mode)
        centred = features["x"] - tf.reduce_mean(features["x"], 0)
        return spec._replace(predictions={"masked": centred + np.float32([0, 0, -np.inf])})

    assert "masked" in str(eh.check_towers(model_fn, input_fn))


@pytest.mark.slow
def test_two_sets_of_rows_in_one_network_are_not_blamed():
    def body(x, training):
        both = tf.tanh(tf.concat([x, -x], 0))
        return tf.cumsum(tf.split(both, 2)[0])

    assert "(Cumsum)" in str(eh.check_towers(model_of(body), input_fn))
