"""An embedding trains to eager Keras's numbers, without a pass over its table."""

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.optimizers import sparse_updates
from tests import graphs
from tests.graphs import assert_close
from tests.training.models import compiled, keras

pytestmark = pytest.mark.tf_keras

TABLE = np.random.default_rng(0).normal(size=(11, 2)).astype(np.float32)
IDS, LABELS = np.int32([3, 3, 7, 0, 3, 7]), np.arange(12, dtype=np.float32).reshape(6, 2)
OPTIMIZERS = {
    "sgd": lambda: keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)),
    "adagrad": lambda: keras.optimizers.Adagrad(0.5),
    "clipped sgd": lambda: keras.optimizers.SGD(0.5, global_clipnorm=0.3),
    "clipped adagrad": lambda: keras.optimizers.Adagrad(0.5, global_clipnorm=0.3),
    "nesterov": lambda: keras.optimizers.SGD(0.1, nesterov=True),
    "momentum": lambda: keras.optimizers.SGD(0.1, 0.9),
}


def embedding():
    return keras.layers.Embedding(11, 2, embeddings_initializer=keras.initializers.Constant(TABLE))


def eagerly(make):
    layer, optimizer = embedding(), make()
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((layer(IDS) - LABELS) ** 2)
        optimizer.apply_gradients([(tape.gradient(loss, layer.embeddings), layer.embeddings)])
    return layer.embeddings.numpy()


def spec_for(make, towers):
    def model_fn(features, labels, mode):
        logits = embedding()(features)
        return eh.RegressionHead(2).create_estimator_spec({}, mode, logits, labels, make())

    replicated = eh.replicate_model_fn(model_fn, devices=graphs.cpus(towers))
    return replicated(tf.constant(IDS), tf.constant(LABELS), eh.ModeKeys.TRAIN)


def on_towers(make):
    with graphs.new_graph():
        spec = spec_for(make, 2)
        with graphs.session() as session:
            session.run(spec.train_op), session.run(spec.train_op)
            return next(
                v for k, v in graphs.variables(session).items() if k.endswith("/embeddings")
            )


def on_replicas(make):
    with graphs.mirrored().scope():
        model = compiled(embedding(), eh.RegressionHead(2), make())
    model.fit(IDS, LABELS, batch_size=6, epochs=2, verbose=0)
    return model.get_weights()[0]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("train", [on_towers, on_replicas])
def test_the_numbers_are_eager_kerass_also_for_ids_that_repeat(name, train):
    assert_close(train(OPTIMIZERS[name]), eagerly(OPTIMIZERS[name]))


@pytest.mark.keras_2
def test_the_momentum_may_be_a_variable():
    def make():
        return keras.optimizers.SGD(0.1, tf.Variable(0.9, trainable=False))

    assert_close(on_towers(make), eagerly(OPTIMIZERS["momentum"]))


@pytest.mark.parametrize("name", ["sgd", "adagrad", "clipped sgd", "clipped adagrad"])
def test_no_op_of_a_step_makes_a_whole_table(name):
    with graphs.new_graph() as graph:
        ops = eh.graphs.ancestors([spec_for(OPTIMIZERS[name], 2).train_op])
    bodies = [function.graph for function in graph._functions.values()]
    ops |= {op for body in bodies for op in eh.graphs.ancestors(body.control_outputs)}
    assert any(op.type.startswith("ResourceScatter") for op in ops)
    assert [op.name for op in ops if any(x.shape == TABLE.shape for x in op.outputs)] == []


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (keras.optimizers.Adam, "Adam"),
        (tf.compat.v1.train.AdamOptimizer, "AdamOptimizer"),
        (OPTIMIZERS["momentum"], "SGD's momentum"),
        (lambda: keras.optimizers.Adagrad(weight_decay=0.1), "Adagrad's weight_decay"),
        (OPTIMIZERS["adagrad"], None),
    ],
)
def test_a_pass_over_a_large_table_is_warned_of(make, cause, monkeypatch, recwarn):
    monkeypatch.setattr(sparse_updates, "_LARGE_TABLE", TABLE.size)
    with graphs.new_graph():
        spec_for(make, 1)
    said = [str(each.message) for each in recwarn if "all 11 rows" in str(each.message)]
    assert [f"because of {cause}." in message for message in said] == [True] * bool(cause)
