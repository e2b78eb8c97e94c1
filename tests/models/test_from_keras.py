"""`model_to_estimator`, beside Keras's own training."""

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests.graphs import assert_close

pytestmark = pytest.mark.tf_keras
keras, layers = tf.keras, tf.keras.layers
X = np.random.default_rng(0).normal(size=(6, 2)).astype(np.float32)


def sequential():
    hidden = [
        layers.Dense(3, kernel_regularizer="l2", activity_regularizer="l2"),
        layers.BatchNormalization(momentum=0.5),
    ]
    model = keras.Sequential([keras.Input([2]), *hidden, layers.Dense(3, name="class")])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.1, 0.9), loss, metrics=["accuracy"])
    return model, {"x": X}, X, np.arange(6) % 3


def squared(labels, outputs):
    return (labels - outputs) ** 2


def functional():
    inputs = [keras.Input([2], name="b"), keras.Input([1], name="a")]
    joined = layers.Concatenate()(inputs)
    outputs = [layers.Dense(1, name="size")(joined), layers.Dense(1, "sigmoid", name="is")(joined)]
    model, metrics = (
        keras.Model(inputs, outputs),
        {"size": ["mae", squared], "is": [keras.metrics.Recall(name="recall")]},
    )
    model.compile("adam", [squared, "binary_crossentropy"], loss_weights=[1, 3], metrics=metrics)
    features = {"a": X[:, :1] ** 2, "b": X}
    return model, features, [X, features["a"]], {"size": X[:, :1], "is": np.float32(X[:, 1:] > 0)}


@pytest.mark.parametrize("make", [sequential, functional])
def test_it_trains_evaluates_and_predicts_as_keras_does(tmp_path, make):
    model, features, x, labels = make()
    y = list(labels.values()) if isinstance(labels, dict) else labels
    weights, estimator = model.get_weights(), eh.model_to_estimator(model, model_dir=tmp_path)

    def input_fn():
        return tf.data.Dataset.from_tensors((features, labels))

    (first,) = estimator.predict(input_fn, yield_single_examples=False)
    results = estimator.train(input_fn).train(input_fn).evaluate(input_fn)
    (model := make()[0]).set_weights(weights)  # Keras 2 cannot use the first after a graph.
    for found, expected in zip(first.values(), tf.nest.flatten(model(x)), strict=True):
        assert_close(found, expected.numpy())
    model.fit(x, y, epochs=2, verbose=0)
    expected = model.evaluate(x, y, return_dict=True, verbose=0)
    expected = {key: value for key, value in expected.items() if not key.endswith("_loss")}
    assert results == pytest.approx(expected | {"global_step": 2}, rel=1e-4)


@pytest.mark.parametrize("loss", ["mse", keras.losses.MeanAbsoluteError(), squared])
def test_sample_weights_reach_the_loss_and_the_weighted_metrics(tmp_path, loss):
    def compiled():
        dense = layers.Dense(2, "softmax", kernel_initializer=keras.initializers.Identity())
        model = keras.Sequential([keras.Input([2]), dense])
        model.compile("sgd", loss, metrics=["mae", "crossentropy"], weighted_metrics=["mae"])
        return model

    labels, weights = np.float32(np.eye(2)[[0, 1, 1, 0, 1, 0]]), np.arange(6, dtype=np.float32)
    batch = {"features": X, "sample_weights": weights}, labels
    estimator = eh.model_to_estimator(compiled(), model_dir=tmp_path)
    results = estimator.evaluate(lambda: tf.data.Dataset.from_tensors(batch))
    shares = np.exp(X) / np.exp(X).sum(1, keepdims=True)
    errors = np.abs(shares - labels).mean(1)  # Both columns are equally far off.
    expected = {
        "loss": np.mean(weights * errors ** (2 if loss in ("mse", squared) else 1)),
        "mae": errors.mean(),
        "weighted_mae": np.average(errors, weights=weights),
        "crossentropy": -np.log(shares[labels > 0]).mean(),
        "global_step": 0,
    }
    assert_close(results, expected)


def test_half_precision_outputs_leave_class_ids_whole(tmp_path):
    last = layers.Dense(300, kernel_initializer="zeros", dtype="mixed_bfloat16")
    model = keras.Sequential([keras.Input([2]), last])
    last.bias.assign(np.float32(np.arange(300) == 257))
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    estimator = eh.model_to_estimator(model, model_dir=tmp_path)
    results = estimator.evaluate(lambda: tf.data.Dataset.from_tensors((X, np.full(6, 257))))
    assert results["accuracy"] == 1
    assert results["loss"] == pytest.approx(np.log(299 + np.e) - 1, abs=0.05)
