"""Keras layers, optimizers and metrics in a `model_fn` that uses no head."""

import copy
import subprocess
import sys
import warnings

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.graphs import assert_close
from tests.keras_graph import harness
from tests.keras_graph.harness import case_a, ones, predicted, unit
from tests.runner import programs
from tests.runner.programs import X, Y, line_input, v1
from tests.stacks import KERAS_3, child_environment

pytestmark = pytest.mark.tf_keras


def adam():
    return tf.keras.optimizers.Adam(0.1, clipnorm=5.0)


def dense():
    return tf.keras.layers.Dense(1, kernel_initializer="zeros")


def gradients(layer, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(layer(x) - y))
    return loss, tape.gradient(loss, layer.trainable_variables)


def returned(optimizer, grads, weights):
    return optimizer.apply_gradients(zip(grads, weights, strict=True))


def grouped(optimizer, grads, weights):
    return tf.group(returned(optimizer, grads, weights), v1.train.get_global_step().assign_add(1))


def dropped(optimizer, grads, weights):
    optimizer.apply(grads, weights)
    return v1.train.get_global_step().assign_add(1)


@pytest.mark.parametrize(
    "train_op", [returned, grouped, pytest.param(dropped, marks=pytest.mark.keras_3)]
)
def test_an_optimizer_trains_as_it_does_eagerly_across_restarts(tmp_path, train_op):
    layer, optimizer = dense(), adam()
    for _ in range(4):
        returned(optimizer, gradients(layer, tf.constant(X), Y)[1], layer.trainable_variables)

    def model_fn(features, labels, mode):
        layer = dense()
        loss, grads = gradients(layer, features["x"], labels)
        step = train_op(adam(), grads, layer.trainable_variables)
        return eh.EstimatorSpec(mode, loss=loss, train_op=step)

    for _ in range(2):
        estimator = eh.Estimator(model_fn, tmp_path).train(line_input(), steps=2)
    assert estimator.get_variable_value("global_step") == 4
    kernel = estimator.get_variable_value("dense/kernel")
    np.testing.assert_allclose(kernel, layer.kernel.numpy(), rtol=1e-5)


def test_an_optimizer_without_gradients_is_refused(tmp_path):
    def model_fn(features, labels):
        adam().apply_gradients([(None, tf.Variable(1.0))])

    with pytest.raises(ValueError, match="got only None"):
        eh.Estimator(model_fn, tmp_path).train(line_input())


@pytest.mark.keras_3
@pytest.mark.parametrize("functional", [False, True])
def test_batch_norm_and_dropout_need_no_wiring(tmp_path, functional):
    masks = []

    def model_fn(features, labels, mode):
        training, norm = mode == "train", tf.keras.layers.BatchNormalization(momentum=0.5)
        if functional:
            norm = tf.keras.Sequential([tf.keras.Input([1]), norm])
        mask = tf.keras.layers.Dropout(0.5)(tf.ones(64), training=training)
        x = norm(features["x"], training=training) * tf.reduce_mean(mask)
        spec = programs.line_model({"x": x}, labels, mode)
        return spec._replace(training_hooks=[programs.Record(mask, masks)])

    estimator = eh.Estimator(model_fn, tmp_path).train(line_input(2)).train(line_input(1))
    (mean,) = [v for name, v in programs.variables(estimator).items() if "moving_mean" in name]
    assert mean == pytest.approx(2 * (1 - 0.5**3))
    assert len({mask.tobytes() for mask in masks}) == 3


def test_names_are_stable_and_the_callers_keras_is_untouched(tmp_path):
    def model_fn(features, labels, mode):
        first = tf.keras.layers.Dense(1, kernel_initializer="ones")
        # Keras 2 would rename the next layer's variables, as it does under `tf.estimator`.
        twice = KERAS_3 and mode == eh.ModeKeys.TRAIN
        x = first(first(features["x"]) if twice else features["x"])
        x = tf.keras.layers.Dense(1, kernel_initializer="ones")(x)
        spec = programs.line_model({"x": x}, labels, mode)
        if mode != eh.ModeKeys.EVAL:
            return spec
        metric = tf.keras.metrics.Sum()
        metric.update_state(labels)
        return spec._replace(eval_metric_ops={"total": metric})

    before = dense().name
    estimator = eh.Estimator(model_fn, tmp_path).train(line_input(1))
    assert dense().name != before
    estimator = eh.Estimator(model_fn, tmp_path).train(line_input(1))
    layers = ["dense/bias", "dense/kernel", "dense_1/bias", "dense_1/kernel"]
    assert estimator.get_variable_names() == [*layers, "global_step", "w"]
    assert [estimator.evaluate(line_input(3))["total"] for _ in range(2)] == [24, 24]
    exported = estimator.export_saved_model(tmp_path / "export", programs.line_receiver)
    predicted = next(estimator.predict(line_input()))["y"]
    assert programs.serve(exported, x=[[1.0]])["y"][0] == pytest.approx(predicted)


@pytest.mark.keras_3
def test_slot_names_do_not_count_the_optimizers_of_the_process(tmp_path):
    def train(optimizer):
        def model_fn(features, labels, mode):
            logits = dense()(features["x"])
            return eh.RegressionHead().create_estimator_spec({}, mode, logits, labels, optimizer)

        return eh.Estimator(model_fn, tmp_path).train(line_input(1))

    names = [train(tf.keras.optimizers.Adam()).get_variable_names() for _ in range(2)]
    assert names[0] == names[1]


def test_dropout_can_start_from_a_checkpoint_without_its_state(tmp_path):
    def model_fn(features, labels, mode):
        x = tf.keras.layers.Dropout(1e-9)(features["x"], training=mode == "train")
        return programs.line_model({"x": x}, labels, mode)

    eh.Estimator(programs.line_model, tmp_path).train(line_input(1))
    estimator = eh.Estimator(model_fn, tmp_path).train(line_input(1))
    exported = estimator.export_saved_model(tmp_path / "export", programs.line_receiver)
    assert programs.serve(exported, x=[[1.0]])["y"] == pytest.approx(programs.line_weight(2))


def test_each_call_of_dropout_and_each_batch_gets_its_own_mask(tmp_path):
    def model_fn(features, labels, mode):
        dropout = tf.keras.layers.Dropout(0.5)
        masks = tf.stack(
            [dropout(tf.tile(features["x"][0], [64]), training=True) for _ in range(2)]
        )
        return programs.line_model(features, labels, mode)._replace(predictions=masks)

    estimator = eh.Estimator(model_fn, tmp_path).train(line_input(1))
    assert len({mask.tobytes() for mask in estimator.predict(line_input(3))}) == 6


def test_a_step_that_a_hook_runs_is_not_run_again(tmp_path):
    class Run(v1.train.SessionRunHook):
        def __init__(self, ops):
            self.ops = ops

        def after_run(self, run_context, run_values):
            run_context.session.run(self.ops)

    def model_fn(features, labels, mode):
        w = v1.get_variable("w", initializer=0.0)
        step = returned(tf.keras.optimizers.SGD(0.01), [10 * w - 20], [w])
        counted = v1.train.get_global_step().assign_add(1)
        return eh.EstimatorSpec(mode, None, w * 1, counted, training_hooks=[Run([step])])

    with pytest.warns(match="left to the hooks"):
        estimator = eh.Estimator(model_fn, tmp_path).train(line_input(), steps=1)
    assert estimator.get_variable_value("w") == pytest.approx(0.2)


def two_steps(train_op):
    """`w` has a v1 step and `b` a Keras step, each of which would take it from 1 to 0.8."""

    def model_fn(features, labels, mode):
        w, b = (v1.get_variable(name, initializer=1.0) for name in "wb")
        step = v1.train.get_global_step()
        v1_step = v1.train.GradientDescentOptimizer(0.1).minimize(w**2, step, [w])
        tf.keras.optimizers.SGD(0.1).apply_gradients([(2 * b, b)])
        return eh.EstimatorSpec(mode, loss=w + b, train_op=train_op(v1_step, step))

    return model_fn


@pytest.mark.parametrize("runner", harness.ESTIMATORS)
def test_a_step_that_is_left_out_beside_another_stays_out(runner, tmp_path):
    with pytest.warns(RuntimeWarning, match=r"\['b'\], which no step updates") as caught:
        estimator = runner(two_steps(lambda v1_step, _: v1_step), tmp_path).train(ones, steps=1)
    assert len([each for each in caught if each.category is RuntimeWarning]) == 1
    state = harness.state_of(estimator)
    assert_close([state["w"], state["b"], state["global_step"]], [0.8, 1, 1])


@pytest.mark.parametrize("runner", harness.ESTIMATORS)
def test_a_train_op_with_no_step_gets_the_left_out_ones_and_a_warning(runner, tmp_path):
    with pytest.warns(match="includes no optimizer's step"):
        estimator = runner(two_steps(lambda _, step: step.assign_add(1)), tmp_path)
        state = harness.state_of(estimator.train(ones, steps=1))
    assert_close([state["w"], state["b"], state["global_step"]], [1, 0.8, 1])


@pytest.mark.parametrize("runner", harness.RUNNERS)
def test_the_graphs_seed_seeds_initializers_and_dropout(runner, tmp_path):
    def body(x):
        hidden = tf.keras.layers.Dropout(0.5)(tf.keras.layers.Dense(16)(x), training=True)
        return tf.keras.layers.Dense(1)(hidden)

    def kernel(folder, seed):
        estimator = runner(case_a(lambda: body), tmp_path / folder, tf_random_seed=seed)
        return estimator.train(ones, steps=3).get_variable_value("dense_1/kernel").tolist()

    assert kernel("a", 1) == kernel("b", 1) != kernel("c", 2)
    assert kernel("d", None) != kernel("e", None)


def regularized(passed):
    def model_fn(features, labels, mode):
        layer = unit(kernel_regularizer=tf.keras.regularizers.L2(1.0), name="decayed")
        logits = layer(features["x"])
        sgd, penalties = tf.keras.optimizers.SGD(0.1), layer.losses if passed else None
        return eh.RegressionHead().create_estimator_spec(
            features, mode, logits, labels, sgd, regularization_losses=penalties
        )

    return model_fn


@pytest.mark.parametrize("runner", harness.RUNNERS)
def test_a_penalty_that_the_head_is_not_given_gets_a_warning(runner, tmp_path):
    with pytest.warns(match=r"\['decayed'\].*regularization_losses=model.losses"):
        estimator = runner(regularized(False), tmp_path / "dropped").train(ones, steps=1)
    assert predicted(estimator) == pytest.approx(0.8)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        estimator = runner(regularized(True), tmp_path / "passed").train(ones, steps=1)
    assert predicted(estimator) == pytest.approx(0.6)


def test_a_train_op_that_trains_a_frozen_layer_gets_a_warning(tmp_path):
    def model_fn(features, labels, mode):
        (layer := unit()).build(tf.TensorShape([None, 1]))
        layer.trainable = False
        loss = tf.reduce_mean(layer(features["x"]) ** 2)
        step = v1.train.GradientDescentOptimizer(0.1).minimize(loss, v1.train.get_global_step())
        return eh.EstimatorSpec(mode, loss=loss, train_op=step)

    with pytest.warns(match="kernel.*frozen"):
        harness.NATIVE(model_fn, tmp_path).train(ones, steps=1)


FREEZES_A_SECOND_KERAS = """
import sys
import tensorflow as tf
import estimator_heads as eh

def model_fn(features, labels, mode):
    import tf_keras
    frozen = tf_keras.layers.Dense(1, use_bias=False, name="frozen")
    logits = tf.keras.layers.Dense(1)(frozen(features))
    frozen.trainable = False
    frozen.set_weights([frozen.get_weights()[0] * 0 + 3])
    sgd = tf.keras.optimizers.SGD(0.1)
    return eh.RegressionHead().create_estimator_spec({}, mode, logits, labels, sgd)

batch = lambda: tf.data.Dataset.from_tensors(([[1.0]], [[7.0]]))
print(eh.Estimator(model_fn, sys.argv[1]).train(batch).get_variable_value("frozen/kernel"))
"""


@pytest.mark.keras_3
@pytest.mark.slow
def test_a_keras_that_is_imported_later_is_served_too(tmp_path):
    command = [sys.executable, "-c", FREEZES_A_SECOND_KERAS, tmp_path]
    assert subprocess.check_output(command, env=child_environment(), text=True) == "[[3.]]\n"


def built_layer():
    (layer := unit())(tf.ones([1, 1]))
    return layer


def outside_metric():
    metric = tf.keras.metrics.Mean()
    return lambda x: unit()(x) + metric(x)


@pytest.mark.parametrize("runner", harness.ESTIMATORS)
@pytest.mark.parametrize("make", [built_layer, unit, outside_metric])
def test_what_is_made_outside_the_model_fn_gets_advice(runner, make, tmp_path):
    outside = make()
    with pytest.raises(ValueError, match="make it inside the model_fn"):
        runner(case_a(lambda: outside), tmp_path).train(ones, steps=1).train(ones, steps=1)


def test_a_step_that_is_kept_where_there_is_no_hook_is_run(tmp_path):
    def model_fn(features, labels, mode):
        w = v1.get_variable("w", initializer=1.0)
        kept.append(tf.keras.optimizers.SGD(0.1).apply_gradients([(2 * w, w)]))
        return eh.EstimatorSpec(mode, None, w * 1, v1.train.get_global_step().assign_add(1))

    kept = []
    with pytest.warns(match="run with it"):
        estimator = harness.NATIVE(model_fn, tmp_path).train(ones, steps=2)
    assert estimator.get_variable_value("w") == pytest.approx(0.64)


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_left_out_step_beside_a_stock_hook_is_run_whoever_holds_it(tmp_path, is_kept):
    def model_fn(features, labels, mode):
        w = v1.get_variable("w", initializer=1.0)
        kept.extend([tf.keras.optimizers.SGD(0.1).apply_gradients([(2 * w, w)])] * is_kept)
        counted, logging = v1.train.get_global_step().assign_add(1), v1.train.NanTensorHook(w * 1)
        return eh.EstimatorSpec(mode, None, w * 1, counted, training_hooks=[logging])

    kept = []
    with pytest.warns(match="run with it"):
        estimator = harness.NATIVE(model_fn, tmp_path).train(ones, steps=2)
    assert estimator.get_variable_value("w") == pytest.approx(0.64)


def tied_table(x):
    table = tf.keras.layers.Embedding(1, 1, embeddings_initializer="ones")
    table.build(None)
    table.trainable = False
    return unit()(x @ table.embeddings)


def through_another_method(x):
    class Encoder(tf.keras.Model):
        def __init__(self):
            super().__init__()
            self.gain = self.add_weight(name="gain", shape=[], initializer="ones")

    (encoder := Encoder()).trainable = False
    return unit()(x * encoder.gain)


@pytest.mark.parametrize("body", [tied_table, through_another_method])
def test_a_frozen_layer_that_is_never_called_stays_frozen(body, tmp_path):
    estimator = harness.NATIVE(case_a(lambda: body), tmp_path).train(ones, steps=1)
    assert predicted(estimator) == pytest.approx(0.8)


def test_a_gan_freezes_a_layer_between_two_steps_without_a_warning(tmp_path):
    def descend(loss, layer):
        pairs = zip(
            tf.gradients(loss, v1.trainable_variables(layer.name)), layer.weights, strict=True
        )
        return tf.keras.optimizers.SGD(0.1).apply_gradients(pairs)

    def model_fn(features, labels, mode):
        critic, maker = unit(name="critic"), unit(name="maker")
        first = descend(tf.reduce_mean(critic(features["x"]) ** 2), critic)
        critic.trainable = False
        loss = tf.reduce_mean(critic(maker(features["x"])) ** 2)
        return eh.EstimatorSpec(mode, loss=loss, train_op=tf.group(first, descend(loss, maker)))

    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        state = harness.state_of(harness.NATIVE(model_fn, tmp_path).train(ones, steps=1))
    assert_close([state["critic/kernel"], state["maker/kernel"]], [[[0.8]], [[1 - 0.2 * 0.64]]])


@pytest.mark.parametrize("in_a_head", [False, True])
def test_a_keras_loss_compares_values(in_a_head, tmp_path):
    class SkipsZeros(tf.keras.losses.Loss):
        def call(self, y_true, y_pred):
            return tf.where(y_true == 0, 0.0, y_pred)[:, 0] + 3

    def model_fn(features, labels, mode):
        head, logits = eh.RegressionHead(loss_fn=SkipsZeros()), features["x"]
        loss = head.loss(labels, logits) if in_a_head else SkipsZeros()(labels, logits)
        return eh.EstimatorSpec(mode, loss=loss, train_op=v1.train.get_global_step().assign_add(1))

    estimator = harness.NATIVE(model_fn, tmp_path).train(ones, steps=1)
    assert estimator.evaluate(ones, steps=1)["loss"] == 3


@pytest.mark.keras_2
def test_a_shallow_copy_of_a_layer_builds_itself():
    with graphs.new_graph():
        twin = copy.copy(layer := unit())
        twin(tf.ones([1, 2]))
        assert (twin.kernel.shape, layer.built) == ([2, 1], False)


def test_a_graph_without_keras_starts_a_session():
    with graphs.new_graph():
        step = v1.train.get_global_step()
        with v1.train.MonitoredSession() as session:
            assert session.run(step) == 0
