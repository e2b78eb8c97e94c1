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
