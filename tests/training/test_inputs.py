import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests.training.models import (
    KERNEL,
    Reference,
    assert_holds,
    compiled,
    data,
    keras,
    linear,
    two_heads,
)


def dense():
    return keras.layers.Dense(2, kernel_initializer=keras.initializers.Constant(KERNEL.tolist()))


def from_dict():
    inputs = {"x": keras.Input([3])}
    return keras.Model(inputs, dense()(inputs["x"]))


def from_list():
    inputs = [keras.Input([2], name="z"), keras.Input([1], name="last")]
    return keras.Model(inputs, dense()(keras.layers.Concatenate()(inputs)))


class Subclassed(keras.Model):
    """Returns logits by head name."""

    def __init__(self):
        super().__init__()
        self.dense = dense()

    def call(self, features):
        logits = self.dense(features["x"])
        return {"a": logits[:, :1], "b": logits[:, 1:]}


@pytest.mark.parametrize("body", [linear, from_dict, from_list, Subclassed])
def test_a_body_gets_the_features_that_it_names(body):
    x, labels, weights = data(8)
    features = {"x": x, "z": x[:, :2], "last": x[:, 2:], "w": weights}
    model = compiled(body(), two_heads(weight_column="w"))
    results = model.test_on_batch(features, labels, return_dict=True)
    assert_holds(results, Reference().step(x, labels, weights))


@pytest.mark.parametrize(
    "body",
    [
        dense,
        lambda: keras.Sequential([dense()]),
        lambda: keras.Sequential([keras.Input([3]), dense()]),
    ],
    ids=["layer", "unbuilt", "built"],
)
def test_a_body_of_one_input_gets_the_feature_that_the_head_leaves(body):
    x, labels, weights = data(8)
    model = compiled(body(), two_heads(weight_column="w"))
    for call in (model.test_on_batch, model.train_on_batch):
        results = call({"pixels": x, "w": weights}, labels, return_dict=True)
        assert_holds(results, Reference().step(x, labels, weights))


def test_missing_features_are_named():
    x = data(2)[0]
    with pytest.raises(ValueError, match=r"body's inputs \['z', 'last'\], got \['x', 'z'\]"):
        compiled(from_list(), two_heads())({"x": x, "z": x})


def test_sample_weight_multiplies_the_weight_column():
    x, labels, weights = data(8)
    model = compiled(linear(), two_heads(weight_column="w"))
    results = model.test_on_batch({"x": x, "w": weights}, labels, weights, return_dict=True)
    assert_holds(results, Reference().step(x, labels, weights**2))


def test_sample_weight_by_head_masks_missing_labels():
    x, labels, weights = data(8)
    known = {"a": weights, "b": np.arange(8, dtype=np.float32) % 2}
    gappy = labels | {"b": np.where(known["b"], labels["b"], np.nan)}
    results = compiled(linear(), two_heads()).test_on_batch(x, gappy, known, return_dict=True)
    for name, own in known.items():
        key = f"loss/{name}"
        assert results[key] == pytest.approx(Reference().step(x, labels, own)[key], 1e-5)


def test_sample_weight_for_an_unknown_head_is_refused():
    x, labels, weights = data(8)
    with pytest.raises(ValueError, match=r"sample_weight must be .* got \['c'\]"):
        eh.training.evaluate(compiled(linear(), two_heads()), [(x, labels, {"c": weights})])


def test_floats_are_cast_and_other_features_are_not():
    class Spy(keras.layers.Layer):
        def call(self, features):
            seen.update({key: value.dtype for key, value in features.items()})
            return features["x"]

    seen = {}
    features = {"x": tf.ones([2, 1], tf.float64), "n": tf.ones([2], tf.int64)}
    eh.training.HeadModel(Spy(autocast=False), eh.RegressionHead())(features)
    assert seen == {"x": tf.float32, "n": tf.int64}
