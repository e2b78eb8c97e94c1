"""`RunConfig(train_distribute=...)` on one machine."""

import types

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests.runner import programs
from tests.runner.programs import RATE, v1
from tests.stacks import KERAS_3

BATCHES = [[1.0, 2.0], [3.0, 4.0], [2.0, 2.0], [0.0, 1.0], [9.0, 9.0]]
# Two batches make a step, so the fifth is left over.
STEPS = [[1, 2, 3, 4], [2, 2, 0, 1]]


def input_fn():
    x = tf.constant(BATCHES)[..., None]
    return tf.data.Dataset.from_tensor_slices(({"x": x}, 2 * x))


def mirrored(model_fn, directory):
    strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    config = eh.RunConfig(train_distribute=strategy, save_summary_steps=1)
    return eh.Estimator(model_fn, directory, config)


def line(features):
    layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", name="line")
    return layer(features["x"])


def test_a_mean_loss_is_scaled_and_reported_as_one_devices(tmp_path):
    estimator = mirrored(programs.line_model, tmp_path).train(input_fn).train(input_fn, steps=1)
    assert estimator.get_variable_value("global_step") == 3
    expected = programs.descend([*STEPS, STEPS[0]])
    assert estimator.get_variable_value("w") == pytest.approx(expected)
    assert programs.scalars(tmp_path, "loss")[1] == pytest.approx(4 * 7.5)
    assert next(estimator.predict(input_fn))["y"] == pytest.approx(expected)


def test_a_summed_loss_is_not_scaled(tmp_path):
    def model_fn(features, labels, mode):
        loss = v1.losses.mean_squared_error(labels, line(features), reduction="weighted_sum")
        step = v1.train.GradientDescentOptimizer(RATE).minimize(loss, v1.train.get_global_step())
        return eh.EstimatorSpec(mode, loss=loss, train_op=step)

    estimator = mirrored(model_fn, tmp_path).train(input_fn, steps=1)
    assert estimator.get_variable_value("line/kernel") == pytest.approx(RATE * 4 * 30)
    assert programs.scalars(tmp_path, "loss")[1] == pytest.approx(4 * 30)


@pytest.mark.parametrize("optimizer", [v1.train.GradientDescentOptimizer, tf.keras.optimizers.SGD])
def test_a_head_trains_as_on_one_device(tmp_path, optimizer):
    def model_fn(features, labels, mode):
        head = eh.RegressionHead()
        return head.create_estimator_spec(features, mode, line(features), labels, optimizer(RATE))

    estimator = mirrored(model_fn, tmp_path).train(input_fn)
    assert estimator.get_variable_value("global_step") == 2
    assert estimator.get_variable_value("line/kernel") == pytest.approx(programs.descend(STEPS))
    assert programs.scalars(tmp_path, "loss")[1] == pytest.approx(4 * 7.5)


@pytest.mark.tf_keras
@pytest.mark.parametrize("scaled", [True, False])
def test_a_keras_optimizer_without_a_head_is_scaled_exactly_once(tmp_path, scaled):
    def model_fn(features, labels, mode):
        errors = tf.square(line(features) - labels)
        loss = tf.nn.compute_average_loss(errors) if scaled else tf.reduce_mean(errors) + 1
        weights = v1.trainable_variables()
        pairs = zip(tf.gradients(loss, weights), weights, strict=True)
        train_op = tf.keras.optimizers.SGD(RATE).apply_gradients(pairs)
        return eh.EstimatorSpec(mode, loss=loss, train_op=train_op)

    estimator = mirrored(model_fn, tmp_path).train(input_fn)
    assert estimator.get_variable_value("global_step") == 2
    assert estimator.get_variable_value("line/kernel") == pytest.approx(programs.descend(STEPS))


@pytest.mark.tf_keras
def test_batch_norm_and_dropout_are_updated(tmp_path):
    masks = []

    def model_fn(features, labels, mode):
        training = mode == eh.ModeKeys.TRAIN
        x = tf.keras.layers.BatchNormalization(momentum=0.5)(features["x"], training=training)
        mask = tf.keras.layers.Dropout(0.5)(tf.ones([1, 64]), training=training)
        spec = eh.RegressionHead().create_estimator_spec(
            features, mode, x * tf.reduce_mean(mask), labels, tf.keras.optimizers.Adam()
        )
        return spec._replace(training_hooks=[programs.Record(mask, masks)])

    estimator = mirrored(model_fn, tmp_path).train(input_fn)
    moving_mean = estimator.get_variable_value("batch_normalization/moving_mean")
    # Keras 2 averages the replicas' statistics. Keras 3 keeps them apart, and the first is saved.
    first, second = (1.5, 2.0) if KERAS_3 else (2.5, 1.25)
    assert moving_mean == pytest.approx(first / 4 + second / 2)
    assert len(masks) == 2
    assert not np.array_equal(*masks)
    assert np.isfinite(estimator.evaluate(input_fn)["loss"])


def test_the_input_must_be_a_dataset(tmp_path):
    with pytest.raises(ValueError, match="must give a Dataset"):
        mirrored(programs.line_model, tmp_path).train(lambda: ({"x": tf.ones([1, 1])}, None))


def test_settings_that_change_no_number_get_a_warning(tmp_path):
    central = tf.distribute.experimental.CentralStorageStrategy(["/cpu:0", "/cpu:1"])
    strategies = types.SimpleNamespace(train_distribute=central, eval_distribute=central)
    config = eh.RunConfig(tmp_path, device_fn=lambda op: "", experimental_distribute=strategies)
    with pytest.warns(RuntimeWarning) as seen:
        estimator = eh.Estimator(programs.line_model, config=config).train(input_fn)
        results = estimator.evaluate(input_fn, steps=1)
    for setting in ("train_distribute", "device_fn", "eval_distribute"):
        assert any(setting in str(each.message) for each in seen)
    assert results["mean"] == pytest.approx(programs.descend(STEPS) * np.mean(STEPS[0]))


def test_numpy_input_fn_passes_for_a_dataset(tmp_path):
    x = np.float32(BATCHES).reshape(-1, 1)
    in_memory = eh.runner.inputs.numpy_input_fn({"x": x}, 2 * x, 2, shuffle=False)
    estimator = mirrored(programs.line_model, tmp_path).train(in_memory)
    estimator.train(lambda: in_memory().take(2))
    assert estimator.get_variable_value("w") == pytest.approx(programs.descend([*STEPS, STEPS[0]]))
