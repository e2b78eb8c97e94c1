"""Gradients that a tower takes by itself, beside one device's."""

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests.distribute.harness import model_of, random_batch, step
from tests.distribute.test_loss_merging import LOSSES, mean
from tests.graphs import assert_close, v1


def clipped_in_a_scope(loss, w, tape):
    with tf.name_scope("gradients"):
        return tf.clip_by_norm(tf.gradients(loss, w)[0], 0.1)


WAYS = {
    "plain": lambda loss, w, tape: tf.gradients(loss, w)[0],
    "named": lambda loss, w, tape: tf.gradients(loss, w, name="grads")[0],
    "clipped_in_a_scope": clipped_in_a_scope,
    "seeded": lambda loss, w, tape: tf.gradients([loss, loss], [w], [2.0, None])[0],
    "tape": lambda loss, w, tape: tape.gradient(loss, {"w": w})["w"],
    "optimizer": lambda loss, w, tape: v1.train.AdamOptimizer().compute_gradients(loss)[0][0],
}


def applied(gradient, w):
    optimizer = eh.TowerOptimizer(v1.train.GradientDescentOptimizer(0.1))
    return optimizer.apply_gradients([(gradient, w)], v1.train.get_global_step())


def assert_as_on_one_device(model_fn, static=False):
    batch = random_batch(5)
    assert_close(step(model_fn, batch, static, towers=3), step(model_fn, batch, static))


@pytest.mark.parametrize(("loss", "static"), [("root", False), ("by_size", True)])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.sweep
def test_they_are_the_whole_batchs(way, loss, static):
    def make_step(loss, w, tape):
        return applied(WAYS[way](loss, w, tape), w)

    assert_as_on_one_device(model_of(LOSSES[loss], make_step), static)


@pytest.mark.parametrize("way", ["plain", "tape"])
@pytest.mark.parametrize("loss", ["times_a_head", "custom_gradient", "normalized_weights"])
def test_for_any_loss_that_can_be_merged(way, loss):
    assert_as_on_one_device(model_of(LOSSES[loss], lambda *a: applied(WAYS[way](*a), a[1])))


def model_with(gradient_of):
    def model_fn(features, labels, mode):
        w = v1.get_variable("w", initializer=np.float32([[0.5], [-0.25], [1.0]]))
        loss, gradient = gradient_of(features["x"], labels, w)
        return eh.EstimatorSpec(mode, loss=loss, train_op=applied(gradient, w))

    return model_fn


def with_a_target_outside_the_tape(x, y, w):
    target = tf.tanh(x @ w) + y
    with tf.GradientTape() as tape:
        with tape.stop_recording():
            weights = tf.sigmoid(x @ w)
        loss = mean(weights * (x @ w - target) ** 2)
    return loss, tape.gradient(loss, w)


def with_stops(x, y, w):
    target = tf.tanh(x @ w) + y
    loss = mean((x @ w - target) ** 2)
    return loss, tf.gradients(loss, w, stop_gradients=[target])[0]


def of_a_vector(x, y, w):
    errors = (x @ w - y) ** 2
    return mean(errors), tf.gradients(errors, w, grad_ys=y)[0]


def of_a_copy(x, y, w):
    copy = tf.cast(w, tf.float64)
    loss = tf.sqrt(mean(tf.cast(tf.cast(x, tf.float64) @ copy, tf.float32) ** 2))
    return loss, tf.cast(tf.gradients(loss, copy)[0], tf.float32)


def after_a_step_uphill(x, y, w):
    (first,) = tf.gradients(mean((x @ w - y) ** 2), w)
    loss = mean((x @ (w + tf.stop_gradient(first / tf.norm(first))) - y) ** 2)
    return loss, tf.gradients(loss, w)[0]


def of_a_table(x, y, w):
    loss = tf.sqrt(mean((tf.gather(w, tf.argmax(x, 1)) - y) ** 2))
    (gradient,) = tf.gradients(loss, w)
    assert isinstance(gradient, tf.IndexedSlices)
    return loss, tf.clip_by_norm(gradient, 0.1)


@pytest.mark.parametrize(
    "gradient_of",
    [
        with_a_target_outside_the_tape,
        with_stops,
        of_a_vector,
        of_a_copy,
        after_a_step_uphill,
        of_a_table,
    ],
)
def test_they_keep_the_meaning_of_the_call(gradient_of):
    assert_as_on_one_device(model_with(gradient_of))


def test_one_that_is_worked_out_from_a_towers_rows_is_refused():
    model_fn = model_with(lambda x, y, w: (mean(x @ w), mean(x, 0)[:, None]))
    with pytest.raises(ValueError, match="gradient of 'w:0' comes from one tower's rows"):
        step(model_fn, random_batch(4), towers=2)
