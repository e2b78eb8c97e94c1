"""Hand-written losses on two mirrored replicas, beside one device."""

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.distribute.harness import model_of, random_batch, step, step_on_replicas
from tests.distribute.test_loss_merging import LOSSES, mean, rows_of, total
from tests.graphs import assert_close, v1
from tests.stacks import KERAS_3


def with_v1(loss, w, tape):
    return v1.train.GradientDescentOptimizer(0.1).minimize(loss, v1.train.get_global_step())


def with_gradients(loss, w, tape):
    return tf.keras.optimizers.SGD(0.1).apply_gradients([(*tf.gradients(loss, w), w)])


def with_tape(loss, w, tape):
    return tf.keras.optimizers.SGD(0.1).apply_gradients([(tape.gradient(loss, w), w)])


def with_more_sources(loss, w, tape):
    gradient = tf.gradients([loss, 0 * total(w)], [w, loss.op.inputs[0]])[0]
    return tf.keras.optimizers.SGD(0.1).apply_gradients([(gradient, w)])


def total_loss(z, y, *_):
    v1.losses.mean_squared_error(y, z)
    return v1.losses.get_total_loss()


def count():
    return tf.distribute.get_strategy().num_replicas_in_sync


def head_loss(z, y):
    return eh.RegressionHead().loss(y, z)


def by_all_reduced_size(z, *_):
    rows = tf.cast(tf.shape(z)[0], tf.float32)
    return total(z**2) / tf.distribute.get_replica_context().all_reduce("sum", rows)


KERAS = LOSSES["keras" if KERAS_3 else "v1"]  # Keras 2 refuses to take a mean under a strategy.
EXACT = {
    "head_and_mean": (lambda z, y, *_: head_loss(z, y) + mean(0 * z), with_gradients),
    "head_and_penalty": (lambda z, y, f, w: 0.5 * head_loss(z, y) + total(w**2), with_tape),
    "head_with_v1": (lambda z, y, *_: head_loss(z, y), with_v1),
    "half_a_mean": (lambda z, y, *_: 0.5 * mean((z - y) ** 2), with_tape),
    "half_a_mean_with_v1": (lambda z, y, *_: mean((z - y) ** 2) / 2, with_v1),
    "half_of_keras": (lambda *given: 0.5 * tf.sqrt(KERAS(*given)), with_tape),
    "keras_with_v1": (KERAS, with_v1),
    "by_the_count": (lambda z, y, f, w: (mean(z**2) + total(w**2)) / count(), with_tape),
    "rows_by_the_count": (lambda z, *_: mean(z**2 / count()), with_tape),
    "by_helpers": (
        lambda z, y, f, w: (
            0.5 * tf.nn.compute_average_loss(z**2) + tf.nn.scale_regularization_loss(total(w**2))
        ),
        with_gradients,
    ),
    "total_loss": (total_loss, with_v1),
    "checked": (lambda z, *_: tf.debugging.check_numerics(mean(z**2), "loss"), with_tape),
    "of_shape_1": (lambda z, *_: mean(z**2, 0), with_gradients),
    "with_more_sources": (LOSSES["masked"], with_more_sources),
    "by_a_helper_with_v1": (lambda z, *_: tf.nn.compute_average_loss(z**2), with_v1),
    **{name: (LOSSES[name], with_tape) for name in ("root", "variance", "by_twice_the_size")},
    **{name: (LOSSES[name], with_tape) for name in ("in_batch_softmax", "by_constant")},
    **{name: (LOSSES[name], with_v1) for name in ("masked", "maximum", "ratio", "v1_weighted")},
    **{name: (LOSSES[name], with_tape) for name in ("custom_gradient", "function_in_the_tail")},
    "function_with_v1": (LOSSES["function_in_the_tail"], with_v1),
    **{name: (LOSSES[name], with_v1) for name in ("by_size", "rows_by_size")},
}


def assert_same_step(on_replicas, on_one_device):
    assert_close(
        *({key: each[key] for key in ("w", "loss")} for each in (on_replicas, on_one_device))
    )


@pytest.mark.parametrize("static", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", EXACT)
@pytest.mark.sweep
def test_replicas_equal_one_device(name, static, tmp_path):
    (loss_of, make_step), batch = EXACT[name], random_batch(6 if static else 5)
    on_replicas = step_on_replicas(model_of(loss_of, make_step), batch, tmp_path, static)
    assert_same_step(on_replicas, step(model_of(loss_of), batch, static))


def test_a_programs_own_all_reduce_is_not_merged_again(tmp_path):
    model_fn, batch = model_of(by_all_reduced_size, with_tape), random_batch(5)
    expected = step(model_of(lambda z, *_: mean(z**2)), batch)
    assert_same_step(step_on_replicas(model_fn, batch, tmp_path), expected)


@pytest.mark.parametrize(
    ("loss_of", "make_step"),
    [
        (lambda z, y, f, w: total(z**2) / 3 + total(w**2), with_v1),
        (lambda z, y, f, w: total(z**2) / (3 * count()) + total(w**2) / count(), with_tape),
        (lambda z, y, f, w: total(z**2 / (3 * count())) + total(w**2), with_tape),
    ],
)
def test_a_sum_that_is_divided_by_the_replica_count_is_the_mean_of_the_replicas_sums(
    loss_of, make_step, tmp_path
):
    batch = random_batch(6)
    expected = step(model_of(lambda z, y, f, w: mean(z**2) + total(w**2)), batch)
    assert_same_step(step_on_replicas(model_of(loss_of, make_step), batch, tmp_path), expected)


@pytest.mark.parametrize(
    ("loss_of", "make_step", "reason"),
    [
        (lambda z, *_: mean(z**2) / 2, with_tape, "taken for the replica count"),
        (lambda z, *_: total(z**2 / 2) / z.shape[0], with_tape, "taken for the replica count"),
        (lambda z, *_: abs(mean(z**2)) / 2 if count() > 1 else mean(z**2), with_tape, "other ops"),
        (lambda z, *_: tf.function(lambda x: total(x**2) / 3)(z), with_v1, "PartitionedCall"),
        (lambda z, *_: tf.function(lambda x: mean(x**2))(z), with_gradients, "PartitionedCall"),
        (lambda z, *_: tf.function(lambda x: total(x**2) / 6)(z), with_tape, "PartitionedCall"),
        (lambda z, *_: total(tf.reshape(z, [3]) ** 2) / 3, with_v1, "raises.*reshape"),
    ],
)
def test_what_cannot_be_shown_is_scaled_as_the_optimizer_expects_with_one_warning(
    loss_of, make_step, reason, tmp_path
):
    batch = random_batch(6)
    with pytest.warns(RuntimeWarning, match=reason) as seen:
        found = step_on_replicas(model_of(loss_of, make_step), batch, tmp_path, True, "always")
    assert sum("train_distribute" in str(each.message) for each in seen) == 1
    assert_same_step(found, step(model_of(lambda z, *_: mean(z**2)), batch))


@pytest.mark.parametrize(
    "loss_of",
    [lambda z, *_: mean(z**2) * 0.5, lambda z, *_: total(z**2) / (rows_of(z) * 2)],
)
def test_the_order_of_a_products_operands_does_not_matter(loss_of, tmp_path):
    found = step_on_replicas(model_of(loss_of, with_tape), random_batch(6), tmp_path)
    assert_same_step(found, step(model_of(lambda z, *_: 0.5 * mean(z**2)), random_batch(6)))


@pytest.mark.parametrize("static", [False, True])
def test_a_heads_penalty_on_the_rows_is_the_whole_batchs(static, tmp_path):
    def loss_of(z, y, f, w):
        penalties = [0.1 * total(z**2), total(abs(z)) / rows_of(z), total(w**2)]
        return eh.RegressionHead().loss(y, z, regularization_losses=penalties)

    batch = random_batch(6 if static else 5)
    found = step_on_replicas(model_of(loss_of, with_tape), batch, tmp_path, static)
    assert_same_step(found, step(model_of(loss_of), batch, static))


def test_a_program_that_keeps_its_layers_in_an_object_survives_the_ghost(tmp_path):
    class Model:
        def __call__(self, features, labels, mode):
            self.w = v1.get_variable("w", initializer=np.float32([[0.5], [-0.25], [1.0]]))
            z = features["x"] @ self.w
            gradients = tf.gradients(loss := total(z**2) / z.shape[0], self.w)
            train_op = tf.keras.optimizers.SGD(0.1).apply_gradients([(gradients[0], self.w)])
            return eh.EstimatorSpec(mode, loss=loss, train_op=train_op)

    found = step_on_replicas(Model(), random_batch(6), tmp_path, static=True)
    assert_same_step(found, step(model_of(lambda z, *_: mean(z**2)), random_batch(6)))


def test_averaging_the_gradients_again_gets_a_warning(tmp_path):
    def averaging(loss, w, tape):
        return tf.keras.optimizers.SGD().apply_gradients([(tape.gradient(loss, w) / count(), w)])

    with pytest.raises(RuntimeWarning, match="Leave the division out"):
        step_on_replicas(model_of(LOSSES["root"], averaging), random_batch(4), tmp_path)


@pytest.mark.filterwarnings("error::RuntimeWarning:estimator_heads")
def test_sparse_features_and_a_maximum_in_batches_that_change_their_size(tmp_path):
    def model_fn(features, labels, mode):
        w = v1.get_variable("w", initializer=np.float32([[0.5], [-0.25], [1.0]]))
        z = tf.nn.safe_embedding_lookup_sparse(w * 1, features)
        loss = tf.reduce_max(tf.abs(z - labels)) + tf.sqrt(mean(z**2))
        gradient = tf.convert_to_tensor(tf.gradients(loss, w)[0])
        train_op = tf.keras.optimizers.SGD(0.1).apply_gradients([(gradient, w)])
        return eh.EstimatorSpec(mode, loss=loss, train_op=train_op)

    def trained(name, sizes, strategy):
        def input_fn():
            ids = tf.sparse.from_dense(np.arange(20).reshape(10, 2) % 3)
            rows = tf.data.Dataset.from_tensor_slices((ids, random_batch(10)[1]))
            return rows.take(6).batch(sizes[0]).concatenate(rows.skip(6).batch(sizes[1]))

        estimator = eh.Estimator(model_fn, tmp_path / name, eh.RunConfig(train_distribute=strategy))
        return estimator.train(input_fn).get_variable_value("w")

    assert_close(trained("replicas", (3, 2), graphs.mirrored()), trained("alone", (6, 4), None))


@pytest.mark.tf_keras
@pytest.mark.slow
def test_a_keras_body_starts_and_trains_as_on_one_device(tmp_path):
    def model_fn(features, labels, mode):
        layers = tf.keras.layers
        steps = layers.Embedding(5, 2)(tf.cast(features["x"] > 0, tf.int32))
        z = layers.Dense(1, name="last")(layers.LSTM(2)(steps))
        loss, weights = tf.sqrt(mean((z - labels) ** 2)), v1.trainable_variables()
        pairs = zip(tf.gradients(loss, weights), weights, strict=True)
        return eh.EstimatorSpec(
            mode, loss=loss, train_op=tf.keras.optimizers.SGD(0.1).apply_gradients(pairs)
        )

    def trained(name, rows, strategy):
        config = eh.RunConfig(train_distribute=strategy, tf_random_seed=1)
        estimator = eh.Estimator(model_fn, tmp_path / name, config)
        estimator.train(lambda: tf.data.Dataset.from_tensor_slices(random_batch(6)).batch(rows))
        return np.append(*map(estimator.get_variable_value, ("last/kernel", "last/bias")))

    assert_close(trained("replicas", 3, graphs.mirrored()), trained("alone", 6, None))


def test_the_regularizer_of_a_variable_counts_once(tmp_path):
    def loss_of(z, y, f, w):
        v1.get_variable("other", initializer=2.0, regularizer=lambda value: value * total(w**2))
        return mean((z - y) ** 2) + v1.losses.get_regularization_loss()

    found = step_on_replicas(model_of(loss_of), random_batch(6), tmp_path)
    assert_same_step(found, step(model_of(loss_of), random_batch(6)))
