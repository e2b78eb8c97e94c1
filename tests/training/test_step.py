"""The step that both routes share: on replicas, under XLA, and in half precision."""

import re

import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics as sk

import estimator_heads as eh
from tests.training.models import (
    KERNEL,
    ROUTES,
    Reference,
    as_tensors,
    assert_holds,
    batched,
    compiled,
    data,
    keras,
    linear,
    mirrored,
    sparing_adamw,
    two_heads,
)

both_routes = pytest.mark.parametrize("route", ROUTES)


@pytest.mark.tf_keras
@both_routes
@pytest.mark.slow
def test_replicas_match_one_device_on_odd_batches(route):
    """Batches of 7 split unevenly in three, and the last, of 1, leaves two replicas empty."""
    arrays, reference = data(22), Reference(l2=0.1, activity=0.05, clip=0.3)
    with mirrored(3).scope():
        l2 = keras.regularizers.L2
        body = linear(kernel_regularizer=l2(0.1), activity_regularizer=l2(0.05))
        model = compiled(body, two_heads(), keras.optimizers.SGD(0.1, clipvalue=0.3))

    for _ in range(2):
        assert_holds(route.train(model, batched(arrays, 7)), reference.epoch(arrays, 7))
    reference.assert_matches(model.get_weights())

    x, labels, weights = arrays
    results = route.evaluate(model, batched(arrays, 7))
    assert_holds(results, reference.epoch(arrays, 7, train=False))
    auc = sk.roc_auc_score(labels["a"], x @ reference.kernel[:, 0], sample_weight=weights)
    assert results["auc/a"] == pytest.approx(auc, abs=5e-4)


def test_replicas_divide_a_single_batch():
    x, labels, _ = data(5)
    errors = (x @ KERNEL[:, :1])[:, 0] - labels["b"]
    with mirrored(2).scope():
        model = compiled(linear(KERNEL[:, :1]), eh.RegressionHead(loss_reduction=eh.Reduction.SUM))
    for predictions in (model.predict(x, 3, verbose=0), model.predict_on_batch(x)):
        np.testing.assert_allclose(predictions["predictions"], x @ KERNEL[:, :1], atol=1e-6)
    expected = {"loss": np.sum(errors**2), "average_loss": np.mean(errors**2)}
    assert_holds(model.test_on_batch(x, labels["b"], return_dict=True), expected)
    assert_holds(model.train_on_batch(x, labels["b"], return_dict=True), expected)
    np.testing.assert_allclose(model.get_weights()[1], [-0.2 * errors.sum()], 1e-5)


def test_each_step_on_replicas_logs_the_whole_batch():
    arrays, seen = data(7), []
    with mirrored(2).scope():
        model = compiled(linear(), two_heads())
    record = keras.callbacks.LambdaCallback(on_batch_end=lambda _, logs: seen.append(logs))
    model.fit(batched(arrays, 7), shuffle=False, callbacks=[record], verbose=0)
    mean = np.average(arrays[1]["b"], weights=arrays[2])
    assert_holds(seen[0], Reference().step(*arrays) | {"label/mean/b": mean})


@both_routes
@pytest.mark.slow
def test_replicas_build_a_body_and_read_words(route):
    x, labels, _ = data(45)
    words = np.where(labels["b"] > 0, "up", "down")
    layers = keras.layers
    with mirrored(2).scope():
        stack = [
            layers.Dense(16),
            layers.BatchNormalization(),
            layers.Dropout(0.1),
            layers.Dense(1),
        ]
        head = eh.BinaryClassHead(label_vocabulary=["down", "up"])
        model = compiled(keras.Sequential(stack), head, keras.optimizers.Adam(0.03))
    route.train(model, batched((x, words), 15).repeat(10))
    assert route.evaluate(model, batched((x, words), 15))["auc"] > 0.95


@both_routes
def test_jit_compile(route):
    arrays, reference = data(16), Reference()
    model = compiled(linear(), two_heads(), jit_compile=True)
    results = route.train(model, batched(arrays, 8))
    assert_holds(results, reference.epoch(arrays, 8))
    assert results["label/mean/b"] == pytest.approx(
        np.average(arrays[1]["b"], weights=arrays[2]), 1e-4
    )
    reference.assert_matches(model.get_weights())


@both_routes
def test_jit_compile_names_the_remedy_for_words(route):
    x, labels, _ = data(8)
    words, z = np.where(labels["a"], "yes", "no"), x @ KERNEL[:, 0]
    head = eh.BinaryClassHead(label_vocabulary=["no", "yes"])
    model, dataset = compiled(linear(KERNEL[:, :1]), head, jit_compile=True), batched((x, words), 8)
    with pytest.raises(ValueError, match=r"head\.encode_labels"):
        route.evaluate(model, dataset)
    results = route.evaluate(model, dataset.map(lambda x, y: (x, head.encode_labels(y))))
    assert_holds(results, {"loss": np.mean(np.logaddexp(0, z) - labels["a"] * z)})


def test_jit_compile_is_declined_on_replicas():
    with mirrored(2).scope(), pytest.warns(UserWarning, match="jit_compile is off"):
        assert not compiled(linear(), two_heads(), jit_compile=True).jit_compile


@pytest.fixture
def policy():
    yield keras.mixed_precision.set_global_policy
    keras.mixed_precision.set_global_policy("float32")


@pytest.mark.parametrize(
    ("route", "name", "replicas"),
    [
        (ROUTES[0], "mixed_float16", 1),
        (ROUTES[1], "mixed_float16", 2),
        (ROUTES[0], "mixed_bfloat16", 1),
    ],
)
@pytest.mark.slow
def test_mixed_precision(route, name, replicas, policy):
    """Weights of 1e-8 give gradients that float16 rounds to 0 unless the loss is scaled."""
    policy(name)
    x, labels, weights = data(16)
    reference = Reference()
    with (mirrored(replicas) if replicas > 1 else tf.distribute.get_strategy()).scope():
        model = compiled(linear(), two_heads("w"), keras.optimizers.SGD(0.1 / 1e-8))
    results = route.train(model, batched(({"x": x, "w": weights * 1e-8}, labels), 8))
    expected = reference.epoch((x, labels, weights), 8)["loss"] * 1e-8
    assert results["loss"] == pytest.approx(expected, rel=0.02, abs=0)
    reference.assert_matches(model.get_weights(), 0.005)


@pytest.mark.tf_keras
@both_routes
def test_adamw_spares_variables_by_name(route):
    """With weight 0 there is no gradient, so decay is all that happens."""
    x, labels, _ = data(8)
    model = compiled(linear(), two_heads(), sparing_adamw())
    model.set_weights([KERNEL, np.ones(2)])
    route.train(model, batched((x, labels, np.zeros(8)), 4))
    np.testing.assert_allclose(model.get_weights()[0], KERNEL * 0.95**2, 1e-6)
    np.testing.assert_array_equal(model.get_weights()[1], [1, 1])


def test_adamw_spares_variables_by_name_in_a_model_fn():
    x, labels, _ = data(8)
    optimizer = sparing_adamw()
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.train.create_global_step()
        layer = keras.layers.Dense(2, kernel_initializer="ones", bias_initializer="ones")
        spec = two_heads("w").create_estimator_spec(
            {"w": tf.zeros(8)}, eh.ModeKeys.TRAIN, layer(tf.constant(x)), labels, optimizer
        )
        session.run(tf.compat.v1.global_variables_initializer())
        session.run(tf.compat.v1.local_variables_initializer())
        for _ in range(2):
            session.run(spec.train_op)
        kernel, bias = session.run([tf.convert_to_tensor(v) for v in layer.weights])
    np.testing.assert_allclose(kernel, np.full((3, 2), 0.95**2), 1e-6)
    np.testing.assert_array_equal(bias, [1, 1])


class TPUStrategyOnCPU(tf.distribute.OneDeviceStrategy):
    """Its name makes the accumulators what they are on a TPU."""


def test_the_step_for_a_tpu_compiles_without_float64_or_strings():
    batch = data(8)
    with TPUStrategyOnCPU("CPU:0").scope():
        heads = [eh.BinaryClassHead(label_vocabulary=["no", "yes"], name="a")]
        heads.append(eh.RegressionHead(name="b", extra_metrics=[eh.metrics.RMSE()]))
        model = compiled(linear(), eh.MultiHead(heads, [2, 0.5]))
    step, tensors = tf.function(model.train_step, jit_compile=True), (as_tensors(batch),)

    assert_holds(model.distribute_strategy.run(step, tensors), Reference().step(*batch))

    graph = step.get_concrete_function(*tensors).graph
    assert not re.findall("DT_DOUBLE|DT_STRING", str(graph.as_graph_def()))
    assert "f64[" not in step.experimental_get_compiler_ir(*tensors)("hlo")


def test_a_frozen_body_is_refused():
    body = linear()
    body.trainable = False
    with pytest.raises(ValueError, match="must have trainable variables"):
        compiled(body, two_heads()).train_on_batch(*data(4))
