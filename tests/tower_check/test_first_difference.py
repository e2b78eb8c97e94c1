"""`check_towers` names the first tensor that differs."""

import inspect

import pytest
import tensorflow as tf

import estimator_heads as eh
from tests.distribute.harness import random_batch

layers = tf.keras.layers


def centred(x):
    return x - tf.reduce_mean(x, 0)


def running(x):
    return tf.cumsum(x)


def in_pairs(x):
    return tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) @ x


@pytest.mark.parametrize(
    ("mix", "op_type", "static"),
    [
        (centred, "Mean", False),
        pytest.param(running, "Cumsum", False, marks=pytest.mark.slow),
        pytest.param(in_pairs, "MatMul", True, marks=pytest.mark.slow),
    ],
)
def test_it_gives_the_op_and_the_line(mix, op_type, static):
    def model_fn(features, labels, mode):
        training = mode == eh.ModeKeys.TRAIN
        hidden = layers.BatchNormalization()(layers.Dense(4)(features["x"]), training=training)
        logits = layers.Dense(1)(mix(layers.Dropout(0.5)(hidden, training=training)))
        optimizer = tf.keras.optimizers.SGD(0.1)
        return eh.RegressionHead().create_estimator_spec(features, mode, logits, labels, optimizer)

    def input_fn():
        return tf.data.Dataset.from_tensor_slices(random_batch(6)).batch(6, static)

    report = eh.check_towers(model_fn, input_fn)
    ending = f"({op_type}), built at {__file__}:{inspect.getsourcelines(mix)[1] + 1}"
    faults = [each for each in report.differences if not each.expected]
    assert {each.mode for each in faults} == {"train", "eval", "infer"}
    assert all(each.first_tensor.endswith(ending) for each in faults), str(report)
    assert f"The first tensor that differs is {faults[0].first_tensor}." in str(report)
