"""Model functions that are wrong on purpose."""

import socket

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.graphs import v1

TRAIN, EVAL, PREDICT = eh.ModeKeys.TRAIN, eh.ModeKeys.EVAL, eh.ModeKeys.PREDICT


def input_fn(params):
    rows = np.ones((params["batch_size"], 1), np.float32)
    return graphs.batches({"x": rows}, rows)()


def model(fields):
    def model_fn(features, labels, mode, params):
        x = features["x"] * v1.get_variable("w", [], initializer=v1.ones_initializer)
        loss = tf.reduce_mean((x - labels) ** 2) if mode != PREDICT else None
        return eh.TPUEstimatorSpec(
            mode, **{"predictions": {"x": x}, "loss": loss, **fields(x, loss)}
        )

    return model_fn


def sgd():
    return v1.train.GradientDescentOptimizer(0.1)


def synced(loss):
    return v1.tpu.CrossShardOptimizer(sgd()).minimize(loss, v1.train.get_global_step())


def lookup(x):
    with tf.init_scope():
        pairs = tf.lookup.KeyValueTensorInitializer([1], [1.0])
        table = tf.lookup.StaticHashTable(pairs, 0.0)
    return table.lookup(tf.cast(x, tf.int32))


def closing_over(x, loss):
    return {"eval_metrics": (lambda sent: {"m": v1.metrics.mean(x)}, [x])}


WRONG = [
    (
        "strings",
        PREDICT,
        lambda x, _: {"predictions": {"x": tf.strings.to_number(tf.as_string(x))}},
    ),
    ("outfeed-dtype", PREDICT, lambda x, _: {"predictions": {"x": tf.cast(x, tf.float16)}}),
    ("float64", EVAL, lambda x, y: {"loss": tf.cast(tf.cast(y, tf.float64) ** 2, tf.float32)}),
    ("lookup-table", EVAL, lambda x, _: {"loss": tf.reduce_sum(lookup(x))}),
    (
        "no-xla-kernel",
        EVAL,
        lambda x, y: {"loss": tf.reshape(tf.numpy_function(abs, [y], tf.float32), [])},
    ),
    ("summary", TRAIN, lambda x, y: {"train_op": tf.group(synced(y), v1.summary.scalar("y", y))}),
    (
        "no-gradient-sync",
        TRAIN,
        lambda x, y: {"train_op": sgd().minimize(y, v1.train.get_global_step())},
    ),
    (
        "step-not-advanced",
        TRAIN,
        lambda x, y: {"train_op": v1.tpu.CrossShardOptimizer(sgd()).minimize(y)},
    ),
    ("nothing-trained", TRAIN, lambda x, y: {"train_op": v1.train.get_global_step().assign_add(1)}),
    ("build-error", PREDICT, lambda x, _: {"predictions": {"x": x[x > 0]}}),
]


@pytest.mark.parametrize(("kind", "mode", "fields"), WRONG, ids=[case[0] for case in WRONG])
def test_faults_are_found(kind, mode, fields):
    report = eh.check_tpu(model(fields), input_fn, modes=[mode])
    finding = next((finding for finding in report[mode] if finding.kind == kind), None)
    assert finding, str(report)
    assert not report.ok
    assert f"{kind}: {finding.where}\n    {finding.remedy}" in str(report)


@pytest.mark.parametrize("control_flow_v2", [False, True])
def test_a_host_function_must_not_close_over_the_device(control_flow_v2):
    report = eh.check_tpu(
        model(closing_over), input_fn, modes=[EVAL], control_flow_v2=control_flow_v2
    )
    assert {finding.kind for finding in report[EVAL]} & {"host-reads-tpu", "build-error"}


@pytest.mark.estimator
def test_tf_estimators_own_classifier_fails_where_ours_passes():
    def with_head(head):
        def model_fn(features, labels, mode, params):
            return head._create_tpu_estimator_spec(features, mode, features["x"], labels)

        return eh.check_tpu(model_fn, input_fn, modes=[EVAL, PREDICT])

    assert all(with_head(tf.estimator.BinaryClassHead()).values())
    assert with_head(eh.BinaryClassHead()).ok


def test_a_sound_model_passes_with_no_session_or_connection(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection"))
    monkeypatch.setattr(v1.Session, "run", lambda *_: pytest.fail("a session"))
    sound = model(lambda x, loss: {} if loss is None else {"train_op": synced(loss)})
    report = eh.check_tpu(sound, input_fn, modes=[TRAIN, PREDICT], cores=8)
    assert str(report) == "train: no findings\ninfer: no findings"


def test_without_the_compiler_it_says_how_to_get_it(monkeypatch):
    monkeypatch.delenv("ESTIMATOR_HEADS_TPU_PYTHON", raising=False)
    with pytest.raises(RuntimeError, match=r'pip install "jax\[tpu\]'):
        eh.check_tpu(model(dict), input_fn, compile_for="v5e")
    with pytest.raises(ValueError, match=r"compile_for must be one of .*v5e"):
        eh.check_tpu(model(dict), input_fn, compile_for="v1")
