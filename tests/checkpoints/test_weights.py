"""Which stored variables are weights, and the warning of those that a model does not use."""

import warnings

import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.checkpoints import matching, weights
from estimator_heads.models import named_optimizers
from tests.models import catalog

pytestmark = pytest.mark.tf_keras
v1, keras = tf.compat.v1, tf.keras
_KERAS = ["Adam", "Adadelta", "Adafactor", "Adagrad", "Adamax", "Ftrl", "Lion", "Nadam", "RMSprop"]
OPTIMIZERS = {
    "ema": lambda: keras.optimizers.Adam(use_ema=True, amsgrad=True, name="mine"),
    "v1": lambda: v1.train.AdamOptimizer(),
    "legacy": lambda: named_optimizers.get_optimizer_instance_v2("Ftrl"),
    "two": lambda: {"kernel": keras.optimizers.Adam(), ".": keras.optimizers.Adam()},
    "scaled": lambda: keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.1, 0.9)),
} | {name: getattr(keras.optimizers, name) for name in _KERAS}


def input_fn():
    return tf.data.Dataset.from_tensors(([[1.0, 2.0], [3.0, 1.0]], [[1.0], [0.0]]))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in _KERAS)) for name in OPTIMIZERS]
)
def test_they_are_the_layers_weights(name, tmp_path):
    expected = []

    def model_fn(features, labels, mode):
        made = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
        for layer in made:
            features = layer(features, training=True)
        expected[:] = [getattr(w, "_value", w).op.name for layer in made for w in layer.weights]
        metrics = [keras.metrics.AUC(), keras.metrics.F1Score()]
        for metric in metrics:
            metric.update_state(labels, tf.sigmoid(features))
        hook = v1.train.LoggingTensorHook({each.name: each.result() for each in metrics}, 1)
        head = eh.BinaryClassHead()
        spec = head.create_estimator_spec({}, mode, features, labels, OPTIMIZERS[name]())
        return spec._replace(training_hooks=[hook])

    path = eh.Estimator(model_fn, tmp_path).train(input_fn).latest_checkpoint()
    assert weights.model_weights(matching.entries_of(path)) == sorted(expected)


def warnings_of(*calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call in calls:
            call()
    return [str(each.message) for each in caught if "does not use" in str(each.message)]


@pytest.mark.parametrize("batch_norm", [False, True])
def test_a_forgotten_batch_norm_is_warned_of_once(batch_norm, tmp_path):
    def made(**options):
        return eh.DNNClassifier([3], catalog.few(), str(tmp_path), **options)

    made(batch_norm=True).train(catalog.input_fn, steps=1)
    estimator = made(batch_norm=batch_norm)
    found = warnings_of(
        lambda: next(estimator.predict(catalog.input_fn)),
        lambda: estimator.evaluate(catalog.input_fn, 1),
    )
    assert ["batchnorm_0/moving_mean" in each for each in found] == [True] * (not batch_norm)


def test_what_only_training_uses_is_not_warned_of(tmp_path):
    def model_fn(features, labels, mode):
        logits = keras.layers.Dense(1, name="main")(features)
        logits += keras.layers.Dense(1, name="extra")(features) if mode == "train" else 0
        return eh.RegressionHead().create_estimator_spec(
            {}, mode, logits, labels, keras.optimizers.SGD()
        )

    estimator = eh.Estimator(model_fn, tmp_path).train(input_fn)
    assert warnings_of(lambda: estimator.evaluate(input_fn)) == []
