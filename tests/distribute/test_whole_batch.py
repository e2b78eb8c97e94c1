import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.distribute.harness import random_batch, step, step_on_replicas
from tests.graphs import assert_close, v1


def test_on_one_device_it_is_the_identity():
    x = tf.ones([2, 3])
    assert eh.whole_batch(x) is x
    assert eh.whole_batch({"x": x})["x"] is x
    with pytest.raises(ValueError, match="must be dense and have rows"):
        eh.whole_batch(tf.constant(1.0))


def softmax_over_the_batch(labels, logits):
    scores = eh.whole_batch(logits) @ tf.transpose(eh.whole_batch(labels))
    return -tf.linalg.diag_part(tf.nn.log_softmax(scores))[:, None]


def centred(labels, logits):
    return (logits - tf.reduce_mean(eh.whole_batch(logits)) - labels) ** 2


def with_head(join=lambda x: x, **options):
    def model_fn(features, labels, mode):
        w = v1.get_variable("w", initializer=np.float32([[0.5], [-0.25], [1.0]]))
        logits, labels = join((features["x"] @ w, labels))
        sgd = v1.train.GradientDescentOptimizer(0.1)
        return eh.RegressionHead(**options).create_estimator_spec({}, mode, logits, labels, sgd)

    return model_fn


HEADS = {
    "whole_loss_fn": with_head(loss_fn=softmax_over_the_batch),
    "own_rows_loss_fn": with_head(loss_fn=centred),
    "joined_inputs": with_head(eh.whole_batch),
    "joined_inputs_summed": with_head(eh.whole_batch, loss_reduction=eh.Reduction.SUM),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_head_equals_one_device(name, tmp_path):
    batch = random_batch(3)
    expected = step(HEADS[name], batch)
    assert_close(step(HEADS[name], batch, towers=4), expected)
    assert_close(step(HEADS[name], batch, static=True, towers=2), expected)
    assert_close(step_on_replicas(HEADS[name], batch, tmp_path), expected)


def test_joined_rows_count_once_in_metrics():
    def model_fn(features, labels, mode):
        head = eh.BinaryClassHead(extra_metrics=[eh.metrics.ConfusionMatrix()])
        return head.create_estimator_spec({}, mode, *eh.whole_batch([features, labels]))

    with graphs.new_graph():
        replicated = eh.replicate_model_fn(model_fn, devices=graphs.cpus(2))
        spec = replicated(tf.constant([[1.0], [-1.0], [1.0]]), tf.constant([1, 0, 0]), "eval")
        with graphs.session() as session:
            results = graphs.evaluate(session, spec.eval_metric_ops, [{}])
    assert_close(results["confusion_matrix"], [[1, 1], [0, 1]])


def test_a_head_model_on_replicas_equals_one_device():
    def trained(strategy):
        with strategy.scope():
            layer = tf.keras.layers.Dense(1, kernel_initializer="ones")
            body = tf.keras.Sequential([tf.keras.Input([3]), layer])
            model = eh.training.HeadModel(body, eh.RegressionHead(loss_fn=softmax_over_the_batch))
            model.compile(tf.keras.optimizers.SGD(0.1))
        features, labels = random_batch(5)
        data = tf.data.Dataset.from_tensors((features["x"], labels))
        loss = eh.training.train_epoch(model, data, verbose=False)["loss"]
        return {"loss": loss, "kernel": layer.get_weights()[0]}

    assert_close(trained(graphs.mirrored()), trained(tf.distribute.get_strategy()))


@pytest.mark.estimator
def test_tpu_shards_join_without_a_finding():
    def model_fn(features, labels, mode, params):
        logits = tf.keras.layers.Dense(1)(features)
        head = eh.RegressionHead(loss_fn=softmax_over_the_batch)
        sgd = v1.train.GradientDescentOptimizer(0.1)
        return head.create_tpu_estimator_spec({}, mode, logits, labels, sgd)

    def input_fn(params):
        rows = tf.data.Dataset.from_tensors(([1.0, 2.0], [1.0])).repeat()
        return rows.batch(params["batch_size"], drop_remainder=True)

    report = eh.check_tpu(model_fn, input_fn)
    assert report.ok, report
