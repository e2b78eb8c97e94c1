"""Ordinary bodies on towers, beside one device, with no soft placement."""

import warnings

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.distribute.harness import step
from tests.graphs import assert_close, v1
from tests.keras_graph import harness
from tests.keras_graph.harness import layers

IDS = np.array([[0, 1], [2, 2], [1, 0], [3, 0], [3, 3]])
Y = np.linspace(-1, 2, 5, dtype=np.float32)[:, None]
START = tf.keras.initializers.Constant(0.3)


def embedded(ids):
    table = np.arange(8.0).reshape(4, 2) / 8
    return layers.Embedding(4, 2, weights=[table], mask_zero=True)(ids)


def summed(ids):
    return tf.reduce_sum(embedded(ids), [1, 2])[:, None]


def scaled_in(place):
    def body(ids, training):
        w = v1.get_variable("w", initializer=0.5)
        return place(lambda x: x * w, summed(ids))

    return body


def recurrent(ids, training):
    return layers.LSTM(1, kernel_initializer=START, recurrent_initializer=START)(embedded(ids))


def in_a_loop(call, x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, call(x)), (0, x))[1]


def normalized(ids, training):
    steps = layers.BatchNormalization(momentum=0.5)(embedded(ids), training=training)
    pooled = layers.GlobalAveragePooling1D()(layers.Activation("tanh")(steps))
    return layers.BatchNormalization(momentum=0.5)(pooled, training=training)[:, :1]


BODIES = {
    "embedding": lambda ids, training: summed(ids),
    "lstm": recurrent,
    "function": scaled_in(lambda call, x: tf.function(call)(x)),
    "branch": scaled_in(lambda call, x: tf.cond(x[0, 0] > -9, lambda: call(x), lambda: x)),
    "loop": scaled_in(in_a_loop),
    "batch_norm": normalized,
}


@pytest.mark.tf_keras
@pytest.mark.parametrize("name", BODIES)
@pytest.mark.slow
def test_a_body_trains_evaluates_and_predicts(name, tmp_path):
    def model_fn(features, labels, mode):
        logits = BODIES[name](features, mode == eh.ModeKeys.TRAIN)
        sgd = tf.keras.optimizers.SGD(0.1)
        return eh.RegressionHead().create_estimator_spec({}, mode, logits, labels, sgd)

    def results(model_fn, folder):
        data = graphs.batches(IDS, Y, repeat=False)
        options = harness.QUIET | {"tf_random_seed": 0}
        estimator = graphs.estimator(model_fn, tmp_path / folder, **options).train(data)
        predictions = [row["predictions"] for row in estimator.predict(data)]
        return harness.state_of(estimator) | estimator.evaluate(data) | {"rows": predictions}

    replicated = eh.replicate_model_fn(model_fn, devices=graphs.cpus(2), whole_batch_norm=True)
    assert_close(results(replicated, "towers"), results(model_fn, "one"), 1e-4)


@pytest.mark.tf_keras
@pytest.mark.parametrize("name", BODIES)
@pytest.mark.slow
def test_a_body_under_a_hand_written_loss_on_a_static_batch(name, tmp_path):
    def model_fn(features, labels, mode):
        logits = BODIES[name](features, mode == eh.ModeKeys.TRAIN)
        loss = tf.keras.losses.MeanSquaredError()(labels, logits)
        (error := tf.keras.metrics.MeanAbsoluteError()).update_state(labels, logits)
        optimizer = eh.TowerOptimizer(v1.train.GradientDescentOptimizer(0.1))
        step = optimizer.minimize(loss, v1.train.get_global_step())
        return eh.EstimatorSpec(mode, loss=loss, train_op=step, eval_metric_ops={"error": error})

    def results(model_fn, folder):
        data = lambda: tf.data.Dataset.from_tensors((IDS, Y))  # noqa: E731
        options = harness.QUIET | {"tf_random_seed": 0}
        estimator = graphs.estimator(model_fn, tmp_path / folder, **options).train(data)
        return harness.state_of(estimator) | estimator.evaluate(data)

    replicated = eh.replicate_model_fn(model_fn, devices=graphs.cpus(2), whole_batch_norm=True)
    # The branch depends on the first row, which is another one on each tower.
    is_told = name == "branch"
    with pytest.warns(match="mixes the rows") if is_told else warnings.catch_warnings():
        if not is_told:
            warnings.filterwarnings("error", category=RuntimeWarning, module="estimator_heads")
        assert_close(results(replicated, "towers"), results(model_fn, "one"), 1e-4)


def sparse_lookup(table, ids):
    rows = tf.RaggedTensor.from_tensor(ids).to_sparse()
    return tf.nn.embedding_lookup_sparse(table, rows, None, combiner="sum")


LOOKUPS = {
    "sparse": sparse_lookup,
    "gather": lambda table, ids: tf.gather(table, ids[:, 0]),
    "mixed": lambda t, ids: sparse_lookup(t, ids) + sparse_lookup(t, ids) + tf.gather(t, ids[:, 0]),
}


@pytest.mark.parametrize("route", ["head", "tower_optimizer"])
@pytest.mark.parametrize("name", LOOKUPS)
def test_sparse_gradients_are_clipped_as_on_one_device(name, route):
    def model_fn(features, labels, mode):
        logits = LOOKUPS[name](v1.get_variable("table", initializer=[[0.0]]), features)
        sgd, head = tf.keras.optimizers.SGD(0.01, global_clipnorm=1.0), eh.RegressionHead()
        if route == "head":
            return head.create_estimator_spec({}, mode, logits, labels, sgd)
        loss = head.loss(labels, logits)
        return eh.EstimatorSpec(mode, loss=loss, train_op=eh.TowerOptimizer(sgd).minimize(loss))

    batch = np.zeros([2, 1], np.int64), np.float32([[10], [-4]])
    table = step(model_fn, batch, towers=2)["table"]
    assert_close(table, [[0.01]] if name == "sparse" else step(model_fn, batch)["table"])


@pytest.mark.tf_keras
@pytest.mark.parametrize("optimizer", [v1.train.GradientDescentOptimizer, tf.keras.optimizers.SGD])
def test_tower_optimizer_skips_frozen_layers_and_applies_constraints(optimizer):
    def model_fn(features, labels, mode):
        frozen = harness.unit(name="frozen")
        logits = harness.unit(kernel_constraint="non_neg", name="limited")(frozen(features))
        frozen.trainable = False
        loss = tf.reduce_mean((logits - labels) ** 2)
        return eh.EstimatorSpec(
            mode, loss=loss, train_op=eh.TowerOptimizer(optimizer(1.0)).minimize(loss)
        )

    values = step(model_fn, (np.ones([2, 1], "f"), np.zeros([2, 1], "f")), towers=2)
    assert_close([values["frozen/kernel"], values["limited/kernel"]], [[[1]], [[0]]])


class MovingAverage(tf.keras.metrics.Metric):
    def __init__(self, mix):
        super().__init__()
        self.mix, self.average = mix, self.add_weight(name="average", initializer="zeros")

    def update_state(self, values):
        self.mix(self.average, tf.reduce_mean(values))

    def result(self):
        return self.average * 1


@pytest.mark.filterwarnings("ignore:replicate_model_fn")
@pytest.mark.parametrize(
    "mix",
    [
        lambda average, x: average.assign(0.5 * average + 0.5 * x),
        lambda average, x: average.assign_add(0.5 * (x - average)),
    ],
)
def test_a_metric_that_keeps_a_moving_average_is_refused(mix):
    def model_fn(features, mode):
        (metric := MovingAverage(mix)).update_state(features)
        return eh.EstimatorSpec(mode, loss=tf.constant(0.0), eval_metric_ops={"m": metric})

    with graphs.new_graph(), pytest.raises(ValueError, match="must be sums"):
        eh.replicate_model_fn(model_fn, devices=graphs.cpus(2))(tf.ones([2, 1]), None, "eval")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_layers_own_penalty_that_is_passed_to_the_head_gets_no_warning(tmp_path):
    class Penalized(tf.keras.layers.Layer):
        def call(self, x):
            self.add_loss(tf.reduce_mean(x**2))
            return x

    def model_fn(features, labels, mode):
        layer = Penalized()
        logits = layer(features * tf.compat.v1.get_variable("w", initializer=1.0))
        optimizer, head = tf.keras.optimizers.SGD(0.1), eh.RegressionHead()
        return head.create_estimator_spec(
            features, mode, logits, labels, optimizer, regularization_losses=layer.losses
        )

    replicated = eh.replicate_model_fn(model_fn, devices=graphs.cpus(2))
    rows = [[1.0], [3.0]]
    estimator = eh.Estimator(replicated, tmp_path).train(graphs.batches(rows, rows), steps=1)
    assert estimator.get_variable_value("w") == pytest.approx(1 - 0.1 * 2 * 5, abs=1e-6)
