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


def assert_as_keras(make, x, y, tmp_path, weights=None):
    """Two steps and an evaluation, beside `train_on_batch` and `evaluate`."""
    model = make()
    start, features = (
        model.get_weights(),
        x if weights is None else {"features": x, "sample_weights": weights},
    )
    estimator = eh.model_to_estimator(model, model_dir=tmp_path)

    def input_fn():
        return tf.data.Dataset.from_tensors((features, y))

    results = estimator.train(lambda: input_fn().repeat(2)).evaluate(input_fn)
    (model := make()).set_weights(start)
    for _ in range(2):
        model.train_on_batch(tf.constant(x), y, weights)
    batch = tf.data.Dataset.from_tensors((x, y) if weights is None else (x, y, weights))
    expected = model.evaluate(batch, return_dict=True, verbose=0)
    assert results == pytest.approx(expected | {"global_step": 2}, rel=1e-4)


NESTINGS = {
    "list": lambda z, a: [z, a],
    "tuple": lambda z, a: (z, a),
    "dict": lambda z, a: {"z": z, "a": a},
}
LOSSES = {
    "one name": lambda nest: "mae",
    "a list": lambda nest: ["mse", keras.losses.Huber(0.5)],
    "nested": lambda nest: nest(squared, "mae"),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("nesting", NESTINGS)
def test_masked_and_weighted_outputs_are_paired_as_keras_pairs_them(tmp_path, nesting, loss):
    nest, rng = NESTINGS[nesting], np.random.default_rng(0)

    def make():
        hidden = layers.Masking(-99.0)(steps := keras.Input([3, 2]))
        model = keras.Model(steps, nest(*(layers.Dense(1, name=name)(hidden) for name in "za")))
        metrics = nest(["mse"], [keras.metrics.MeanAbsoluteError(name="off")])
        factors = None if loss == "one name" else [1.0, 5.0]
        model.compile("sgd", LOSSES[loss](nest), loss_weights=factors, weighted_metrics=metrics)
        return model

    x, z, a, u, v = (np.float32(rng.random((4, 3, width))) for width in (2, 1, 1, 1, 1))
    x[1:, 2] = z[1:, 2] = -99
    # A dataset would stack a list into one tensor.
    data = (lambda *pair: pair) if nesting == "list" else nest
    weights = data(u[..., 0], v[..., 0]) if loss == "a list" else None
    assert_as_keras(make, x, data(z, 9 * a), tmp_path, weights)


def adapted(layer, data):
    layer.adapt(data)
    return layer


WORDS = np.array([["b"], ["a c"], ["b"], ["d"], ["b"], ["a c"]], object)
SCALE = 3.0
FIRST_LAYERS = {
    "lambda": (X, lambda: layers.Lambda(lambda x: tf.tanh(SCALE * x))),
    "normalization": (X, lambda: adapted(layers.Normalization(), 3 * X + 1)),
    "discretization": (
        X,
        lambda: adapted(layers.Discretization(num_bins=3, output_mode="multi_hot"), X),
    ),
    "lookup": (WORDS, lambda: adapted(layers.StringLookup(output_mode="multi_hot"), WORDS[:3])),
    "tf_idf": (WORDS, lambda: adapted(layers.TextVectorization(output_mode="tf_idf"), WORDS[:3])),
}


@pytest.mark.parametrize("name", FIRST_LAYERS)
def test_a_layer_keeps_what_its_config_loses(tmp_path, name):
    x, first = tf.constant(FIRST_LAYERS[name][0]), FIRST_LAYERS[name][1]

    def make():
        own, given = (keras.Input(x.shape[1:], dtype=x.dtype.name) for _ in range(2))
        inner = keras.Model(own, first()(own))
        (model := keras.Model(given, layers.Dense(1)(inner(given)))).compile("sgd", "mse")
        return model

    assert_as_keras(make, x.numpy(), X[:, :1], tmp_path)


def test_the_models_own_compute_loss_is_used(tmp_path):
    class Doubling(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return 2 * super().compute_loss(x, y, y_pred, sample_weight)

    model = Doubling([keras.Input([2]), layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    batch = lambda: tf.data.Dataset.from_tensors((X, np.full([6, 1], 3.0)))  # noqa: E731
    assert eh.model_to_estimator(model, model_dir=tmp_path).evaluate(batch)["loss"] == 18


def test_a_subclassed_model_is_refused_by_name(tmp_path):
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(1)

        def call(self, x):
            return self.dense(x)

    (model := Own()).compile("sgd", "mse")
    model(X)
    with pytest.raises(ValueError, match="got the subclassed model Own"):
        eh.model_to_estimator(model, model_dir=tmp_path)


@pytest.mark.parametrize(
    ("loss", "factors", "expected"),
    [("mae", [1, 10], 32), ("mae", {"b": 10}, 32), ({"b": "mse"}, None, 9)],
)
def test_the_short_forms_of_keras_2_work_on_keras_3_too(tmp_path, loss, factors, expected):
    x = keras.Input([2])
    model = keras.Model(x, [layers.Dense(1, None, False, "zeros", name=name)(x) for name in "ab"])
    model.compile("sgd", loss, loss_weights=factors, metrics=["mse"])
    batch = X, {"a": np.full([6, 1], 2.0), "b": np.full([6, 1], 3.0)}
    results = eh.model_to_estimator(model, model_dir=tmp_path).evaluate(
        lambda: tf.data.Dataset.from_tensors(batch)
    )
    assert [results[key] for key in ("loss", "a_mse", "b_mse")] == [expected, 4, 9]


class TwoLayers(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.first, self.second = layers.Dense(2), layers.Dense(2)

    def build(self, shape):
        for part in (self.first, self.second):
            with tf.name_scope(part.name):
                part.build(shape)

    def call(self, x):
        return self.second(tf.tanh(self.first(x)))


def halved(x):
    return x / 2


def with_a_frozen_sublayer(x):
    y = (layer := TwoLayers())(x)
    layer.first.trainable = False
    return y


def with_a_shared_layer(x):
    shared = layers.Dense(2, halved)
    return shared(shared(x))


def test_a_layer_that_nested_models_share_is_refused(tmp_path):
    inner = keras.Sequential([keras.Input([2]), shared := layers.Dense(2, name="both")])
    (model := keras.Model(x := keras.Input([2]), shared(inner(x)))).compile("sgd", "mse")
    with pytest.raises(ValueError, match=r"share layers between nested models, got \['both'\]"):
        eh.model_to_estimator(model, model_dir=tmp_path)


class WeightedTotal(keras.metrics.Sum):
    def update_state(self, y_true, y_pred, sample_weight=None):
        return super().update_state(tf.reduce_sum(y_true[:, 0] * sample_weight))


@pytest.mark.parametrize("body", [with_a_frozen_sublayer, with_a_shared_layer])
def test_what_is_frozen_or_shared_stays_so_and_metrics_get_the_weights_as_they_came(tmp_path, body):
    def make():
        model = keras.Model(x := keras.Input([2]), body(x))
        model.compile(keras.optimizers.SGD(0.1), "mse", weighted_metrics=[WeightedTotal("total")])
        return model

    assert_as_keras(make, X, X**2, tmp_path, np.arange(6, dtype=np.float32))


def test_a_checkpoint_has_none_of_the_metrics_that_compile_adds(tmp_path):
    model, features, _, labels = functional()
    estimator = eh.model_to_estimator(model, model_dir=tmp_path)
    estimator.train(lambda: tf.data.Dataset.from_tensors((features, labels)))
    assert not [name for name in estimator.get_variable_names() if "total" in name]
    with pytest.raises(ValueError, match=r"labels must have the outputs \['is'\]"):
        estimator.evaluate(lambda: tf.data.Dataset.from_tensors((features, {"size": X[:, :1]})))
