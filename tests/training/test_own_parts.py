"""`HeadModel` with a user's own head, metric, body or DataFrames."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests.graphs import assert_close
from tests.heads.own_heads import BASES, absolute_error_head
from tests.heads.test_tables import ENTROPIES, LABELS, LOGITS, WEIGHTS, swapped
from tests.metrics.test_features import Revenue
from tests.stacks import KERAS_3
from tests.training.models import ROUTES, Loop, batched, compiled, keras, linear

X, Y = np.array([[1], [2]], np.float32), np.array([[5], [7]], np.float32)
W = np.array([3, 0], np.float32)


def doubling(**options):
    return linear(np.array([[2.0]], np.float32), **options)


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("adds_penalty", [False, True])
@pytest.mark.parametrize(("route", "eager"), [(ROUTES[0], False), (Loop, False), (Loop, True)])
@pytest.mark.sweep
def test_a_layer_penalty_is_trained_on_once(base, adds_penalty, route, eager):
    body = doubling(kernel_regularizer=keras.regularizers.L2(0.5))
    model = compiled(body, absolute_error_head(base, adds_penalty), run_eagerly=eager)
    logs = route.train(model, batched((X, Y), 2))
    assert_close([logs["loss"], logs["regularization_loss"]], [3 + 2, 2])
    assert_close(model.get_weights()[0], [[2 - 0.1 * (-1.5 + 2)]])


@pytest.mark.estimator
def test_a_penalty_with_one_of_tf_estimator_s_own_heads():
    body = doubling(kernel_regularizer=keras.regularizers.L2(0.5))
    logs = Loop.train(compiled(body, tf.estimator.RegressionHead()), batched(({"x": X}, Y), 2))
    assert_close([logs["loss"], logs["regularization_loss"]], [9 + 2, 2])


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("inside", ["nothing", "multi", "sequential"])
def test_sample_weight_is_used_or_refused(base, inside):
    def loss(own):
        batch, head = ({"x": X}, Y, W), own
        if inside == "multi":
            batch, head = (X, {"own": Y}, W), eh.MultiHead([own])
        if inside == "sequential":
            batch = ({"x": X, "mask": np.ones((2, 1))}, Y, W[:, None])
            head = eh.SequentialHeadWrapper(own, "mask")
        return Loop.evaluate(compiled(doubling(), head), batched(batch, 2))["loss"]

    with pytest.raises(ValueError, match="AbsoluteError 'own': got a sample_weight"):
        loss(absolute_error_head(base))
    key = eh.Head.SAMPLE_WEIGHT
    assert_close(loss(absolute_error_head(base, weight_key=key, uses_sample_weight=True)), 4.5)


def test_a_head_that_hands_its_features_to_one_of_ours_takes_sample_weight():
    head = absolute_error_head("ours", loss=eh.RegressionHead().loss)
    assert_close(Loop.evaluate(compiled(doubling(), head), batched((X, Y, W), 2))["loss"], 13.5)


def test_sample_weight_for_another_head_is_no_fault():
    head = eh.MultiHead([absolute_error_head("ours"), eh.RegressionHead(name="b")])
    model = compiled(linear(np.array([[2.0, 2.0]], np.float32)), head)
    logs = Loop.evaluate(model, batched((X, {"own": Y, "b": Y}, {"b": W}), 2))
    assert_close([logs["loss/own"], logs["loss/b"]], [3, 13.5])


@pytest.mark.parametrize("weights", ["column", "sample_weight"])
@pytest.mark.parametrize("multi", [False, True])
def test_data_frames_are_matched_by_name(weights, multi):
    head = eh.MultiTaskBinaryHead(["a", "b"], weight_column="w", name="tasks")
    body, expected = linear(np.eye(2, dtype=np.float32)), (ENTROPIES * WEIGHTS).mean(0).sum()
    model = compiled(body, eh.MultiHead([head]) if multi else head, keras.optimizers.SGD(0.0))
    x, y, w = {"x": LOGITS, "w": swapped(WEIGHTS)}, swapped(LABELS), None
    if weights == "sample_weight":
        x, w = {"x": LOGITS, "w": np.ones(3, np.float32)}, swapped(WEIGHTS)
    logs = model.fit(x, y, sample_weight=w, validation_data=(x, y, w), verbose=0).history
    losses = [*logs["loss"], *logs["val_loss"], model.evaluate(x, y, 3, 0, w)[0]]
    losses += [model.test_on_batch(x, y, w)[0], Loop.evaluate(model, [(x, y, w)])["loss"]]
    assert_close(losses, [expected] * 5)


def test_a_data_frame_of_labels_by_head():
    head = eh.MultiHead([eh.BinaryClassHead(name="a"), eh.BinaryClassHead(name="b")])
    model = compiled(linear(np.eye(2, dtype=np.float32)), head)
    loss = model.evaluate(pd.DataFrame(LOGITS), swapped(LABELS), verbose=0)[0]
    assert_close(loss, ENTROPIES.mean(0).sum())


class Branching(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.inner = doubling()

    def call(self, x):
        if tf.reduce_sum(x) > 0:
            return self.inner(x)
        return -x


@pytest.mark.keras_2
@pytest.mark.tf_keras
@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_a_body_may_branch_on_a_tensor(route, jit_compile):
    model = compiled(Branching(), eh.RegressionHead(), jit_compile=jit_compile)
    assert_close(model.predict(-X, verbose=0)["predictions"], X)
    assert_close(route.evaluate(model, batched((-X, Y), 2))["loss"], (16 + 25) / 2)
    assert_close(route.train(model, batched((X, Y), 2))["loss"], 9)
    assert_close(model.get_weights()[0], [[2 + 0.1 * 9]])


@pytest.mark.keras_2
@pytest.mark.tf_keras
def test_a_body_that_branches_is_exported(tmp_path):
    def receiver():
        x = tf.compat.v1.placeholder(tf.float32, [None, 1])
        return eh.export.TensorServingInputReceiver(x, {"x": x})

    model = compiled(Branching(), eh.RegressionHead())
    model(X)
    loaded = tf.saved_model.load(model.export_saved_model(tmp_path, receiver))
    for x, expected in [(X, 2 * X), (-X, X)]:
        assert_close(loaded.signatures["predict"](x=tf.constant(x))["predictions"], expected)


def rising_revenue(callback):
    model = compiled(doubling(), eh.RegressionHead(extra_metrics=[Revenue()]))
    model.optimizer.learning_rate = 0.01
    features = {"pixels": X, "price": np.ones(2, np.float32)}
    return model.fit(features, Y, epochs=4, callbacks=[callback], verbose=0).history["revenue"]


@pytest.mark.keras_3
def test_a_callback_follows_a_metric_s_direction():
    assert len(rising_revenue(keras.callbacks.EarlyStopping("revenue", patience=1))) == 4


@pytest.mark.keras_2
def test_a_callback_that_guessed_the_wrong_direction_is_warned_of():
    with pytest.warns(RuntimeWarning, match="a higher 'revenue' is better.*mode='max'"):
        rising_revenue(keras.callbacks.EarlyStopping("revenue", patience=1))


def test_a_metric_named_like_a_built_in_one_has_its_direction():
    metrics = {name: keras.metrics.Mean() for name in ("accuracy/own", "top_3_accuracy", "other")}
    head = absolute_error_head("ours", metrics=lambda regularization_losses: metrics)
    directions = compiled(doubling(), head).step.tally.higher_is_better
    assert [directions.get(key) for key in ["loss", *metrics]] == [False, True, True, None]


def test_a_metric_may_read_the_body_s_only_input():
    model = compiled(doubling(), eh.RegressionHead(extra_metrics=[Revenue()]))
    assert_close(Loop.evaluate(model, batched(({"price": X}, Y), 2))["revenue"], 2 + 8)


def test_keras_s_own_keywords():
    options = {"name": "m", "dtype": "float64", "trainable": False}
    options |= {"activity_regularizer": keras.regularizers.L1()} if KERAS_3 else {"dynamic": True}
    model = eh.training.HeadModel(doubling(), eh.RegressionHead(), **options)
    assert {key: getattr(model, key) for key in options} == options
