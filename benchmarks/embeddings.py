"""A step on a large Keras `Embedding`, beside the same step with TensorFlow's sparse kernels."""

import numpy as np
import tensorflow as tf

import estimator_heads as eh
from benchmarks.race import OURS, Race, repeating
from benchmarks.training import in_an_estimator

v1, layers = tf.compat.v1, tf.keras.layers
IDS, WIDTH, ROWS, RATE = 1_000_000, 16, 256, 0.5
OPTIMIZERS = {
    "SGD": (tf.keras.optimizers.SGD, v1.train.GradientDescentOptimizer),
    "Adagrad": (tf.keras.optimizers.Adagrad, v1.train.AdagradOptimizer),
}
_RNG = np.random.default_rng(0)
BATCH = _RNG.integers(IDS, size=ROWS), _RNG.standard_normal((ROWS, WIDTH), np.float32)


def _model_fn(optimizer, with_keras):
    def model_fn(features, labels, mode):
        if with_keras:
            logits = layers.Embedding(IDS, WIDTH, "zeros", name="table")(features)
        else:
            table = v1.get_variable("table/embeddings", [IDS, WIDTH], None, tf.zeros_initializer)
            logits = tf.gather(table, features)
        head = eh.RegressionHead(WIDTH)
        return head.create_estimator_spec(features, mode, logits, labels, optimizer(RATE))

    return model_fn


def _in_the_runner(model_fn):
    config = eh.RunConfig(session_config=v1.ConfigProto(device_count={"CPU": 2}))

    def input_fn():
        return tf.data.Dataset.from_tensors(BATCH).repeat()

    return in_an_estimator(eh, model_fn, input_fn, "table/embeddings", config)


def _in_a_head_model(optimizer):
    embedding = layers.Embedding(IDS, WIDTH, "zeros")
    body = tf.keras.Sequential([tf.keras.Input([], dtype="int64"), embedding])
    model = eh.training.HeadModel(body, eh.RegressionHead(WIDTH))
    model.compile(optimizer(RATE))
    batch, step = tuple(map(tf.constant, BATCH)), tf.function(model.train_step)
    return repeating(lambda: step(batch), lambda: {"weights": embedding.get_weights()[0]})


def _in_a_function(optimizer):
    table, optimizer = tf.Variable(tf.zeros([IDS, WIDTH])), optimizer(RATE)
    batch = tuple(map(tf.constant, BATCH))

    @tf.function
    def step(ids, labels):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((tf.gather(table, ids) - labels) ** 2)
        optimizer.apply_gradients([(tape.gradient(loss, table), table)])
        return loss

    return repeating(lambda: step(*batch), lambda: {"weights": table.numpy()})


def embeddings():
    def on_towers(model_fn):
        return eh.replicate_model_fn(model_fn, devices=["/cpu:0", "/cpu:1"])

    for name, (keras, sparse) in OPTIMIZERS.items():
        model_fns = {OURS: _model_fn(keras, True), "sparse": _model_fn(sparse, False)}
        for where, wrap in {"runner": lambda model_fn: model_fn, "two towers": on_towers}.items():
            contenders = {who: _in_the_runner(wrap(fn)) for who, fn in model_fns.items()}
            yield Race(f"Embedding step, {name}, {where}", 0.5, contenders, rounds=3)
        contenders = {OURS: _in_a_head_model(keras), "sparse": _in_a_function(sparse)}
        yield Race(f"Embedding step, {name}, `HeadModel`", 0.5, contenders)
