"""Hand-written losses on towers, beside one device."""

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.distribute.harness import TRAIN, model_of, random_batch, step
from tests.graphs import assert_close, v1

mean, total = tf.reduce_mean, tf.reduce_sum


def chosen(values, features):
    return tf.boolean_mask(values, features["chosen"][:, 0] > 0)


def rows_of(z):
    return z.shape[0] or tf.cast(tf.shape(z)[0], tf.float32)


def in_batch_softmax(z, y, *_):
    scores = eh.whole_batch(z) @ tf.transpose(eh.whole_batch(y))
    return total(
        tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(tf.shape(scores)[0]), scores)
    )


def guarded_mean(z, y, f, w):
    count, errors = total(f["chosen"]), total(f["chosen"] * (z - y) ** 2)
    return tf.cond(count > 0, lambda: errors / count, lambda: 0.0)


def by_class_counts(z, y, f, w):
    classes = tf.cast(y[:, 0] > 0, tf.int32)
    counts = total(tf.one_hot(classes, 2, dtype=tf.int32), 0)
    return mean(z[:, 0] ** 2 / tf.cast(tf.gather(counts, classes), tf.float32))


@tf.custom_gradient
def custom_root(x):
    root = tf.sqrt(x)
    return root, lambda upstream: upstream * 0.5 / root


def keras_loss(z, y, f, w):
    return tf.keras.losses.MeanSquaredError()(y, z)


LOSSES = {
    "keras": keras_loss,
    "root": lambda z, y, f, w: tf.sqrt(mean((z - y) ** 2)) + 3 * total(w**2),
    "masked": lambda z, y, f, w: mean(chosen((z - y) ** 2, f)),
    "ratio": lambda z, y, f, w: tf.math.log(total(f["weight"] * z**2) / total(f["weight"])),
    "maximum": lambda z, y, f, w: tf.reduce_max(tf.abs(z - y)) - tf.reduce_min(chosen(z, f)),
    "by_size": lambda z, y, f, w: total((z - y) ** 2) / rows_of(z),
    "by_inverse_size": lambda z, y, f, w: tf.nn.l2_loss(z - y) * (1 / rows_of(z)),
    "by_twice_the_size": lambda z, y, f, w: total((z - y) ** 2) / (2 * rows_of(z)),
    "by_one_less": lambda z, y, f, w: total((z - y) ** 2) / (rows_of(z) - 1),
    "rows_by_size": lambda z, y, f, w: total((z - y) ** 2 / rows_of(z)),
    "times_size": lambda z, y, f, w: (mean(z**2) + total(w**2)) * rows_of(z),
    "class_weights": by_class_counts,
    "time_major_columns": lambda z, y, f, w: mean(total(tf.transpose(z * f["x"]) ** 2, 1) ** 0.5),
    "by_constant": lambda z, y, f, w: total((z - y) ** 2) / 7,
    "v1": lambda z, y, f, w: v1.losses.mean_squared_error(y, z),
    "v1_weighted": lambda z, y, f, w: v1.losses.huber_loss(y, z, f["chosen"]),
    "variance": lambda z, y, f, w: tf.math.reduce_std(z - y),
    "log_sum_exp": lambda z, y, f, w: tf.reduce_logsumexp(z),
    "normalized_weights": lambda z, y, f, w: total(z**2 * f["weight"] / total(f["weight"])),
    "by_column": lambda z, y, f, w: total(mean(z * f["x"], 0) ** 2),
    "time_major": lambda z, y, f, w: (
        total(t := tf.transpose(z * f["x"]) ** 2) / tf.cast(tf.shape(t)[1], tf.float32)
    ),
    "custom_gradient": lambda z, y, f, w: custom_root(mean(z**2)),
    "function_in_the_tail": lambda z, y, f, w: tf.function(tf.sqrt)(mean(z**2)),
    "silu_of_centred": lambda z, y, f, w: mean(tf.nn.silu(z - mean(z)) * y),
    "guarded": guarded_mean,
    "in_batch_softmax": in_batch_softmax,
    "centred": lambda z, y, f, w: mean((z - mean(eh.whole_batch(z)) - y) ** 2),
    "times_a_head": lambda z, y, f, w: eh.RegressionHead().loss(y, z) * mean(z**2),
}
MIXING = {
    "TopKV2": lambda z, y, f, w: mean(tf.math.top_k(z[:, 0], 2).values),
    "MatMul": lambda z, y, f, w: total(tf.matmul(z, f["x"], transpose_a=True) ** 2),
}
SPLITS = {"static-even": (10, 2, True), "static-uneven": (5, 3, True), "dynamic": (3, 4, False)}


@pytest.mark.parametrize(("rows", "towers", "static"), SPLITS.values(), ids=SPLITS)
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.sweep
def test_towers_equal_one_device(name, rows, towers, static):
    model_fn, batch = model_of(LOSSES[name]), random_batch(rows)
    assert_close(step(model_fn, batch, static, towers), step(model_fn, batch, static))


@pytest.mark.parametrize(("rows", "towers"), [(5, 2), (9, 8)])
def test_a_keras_loss_on_static_rows(rows, towers):
    def model_fn(features, labels, mode):
        loss = tf.keras.losses.MeanSquaredError()(
            labels, features * v1.get_variable("w", initializer=1.0)
        )
        step = eh.TowerOptimizer(v1.train.GradientDescentOptimizer(0.1)).minimize(loss)
        return eh.EstimatorSpec(mode, loss=loss, train_op=step)

    with graphs.new_graph():
        replicated = eh.replicate_model_fn(model_fn, devices=["/cpu:0"] * towers)
        spec = replicated(tf.ones([rows, 1]), tf.zeros([rows, 1]), TRAIN)
        with graphs.session() as session:
            assert session.run(spec.loss) == pytest.approx(1.0)


@pytest.mark.parametrize("reduction", [eh.Reduction.SUM, eh.Reduction.SUM_OVER_BATCH_SIZE])
def test_a_constant_that_equals_a_shards_size_is_told_from_that_size(reduction):
    model_fn = model_of(lambda z, *rest: total(z**2) / 3 + keras_loss(z, *rest))
    on_towers = step(model_fn, random_batch(6), True, 2, loss_reduction=reduction)
    assert_close(on_towers, step(model_fn, random_batch(6), True))


def random_loss(rng, depth):
    """A positive scalar, composed of reductions, masks and scalar functions."""
    if depth == 0:
        rows = [lambda z, y: (z - y) ** 2, lambda z, y: tf.abs(z), lambda z, y: tf.sigmoid(z * y)]
        masks = [lambda x, f: x, chosen, lambda x, f: x * f["weight"]]
        reductions = [mean, total, tf.reduce_max, tf.norm, lambda x: total(x) / rows_of(x)]
        row, mask, reduce = (rng.choice(options) for options in (rows, masks, reductions))
        return lambda z, y, f, w: reduce(mask(row(z, y), f))
    first, second = random_loss(rng, depth - 1), random_loss(rng, rng.integers(depth))
    outer = rng.choice([tf.sqrt, tf.math.log1p, tf.tanh, lambda x: 1.7 * x])
    combine = rng.choice([tf.add, tf.multiply, tf.maximum, lambda a, b: a / (b + 1)])
    return lambda *a: combine(outer(first(*a)), second(*a)) + 0.01 * total(a[-1] ** 2)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.slow
def test_random_losses_equal_one_device(seed):
    rng = np.random.default_rng(seed)
    model_fn, batch = model_of(random_loss(rng, 2)), random_batch(rng.integers(2, 13), seed)
    static, towers = bool(seed % 2), rng.integers(2, 5)
    assert_close(step(model_fn, batch, static, towers), step(model_fn, batch, static), 1e-4)


def test_what_cannot_be_taken_apart_is_averaged_with_one_warning():
    hidden = tf.function(lambda z: mean(z**2))
    model_fn, batch = model_of(lambda z, *_: hidden(z)), random_batch(5)
    with (
        graphs.new_graph(),
        pytest.warns(RuntimeWarning, match="PartitionedCall.*whole_batch") as seen,
    ):
        spec = eh.replicate_model_fn(model_fn, devices=graphs.cpus(2))(
            *tf.nest.map_structure(tf.constant, batch), TRAIN
        )
        with graphs.session() as session:
            loss = session.run(spec.loss)
    assert len(seen) == 1
    assert_close(loss, step(model_fn, batch)["loss"])


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", MIXING)
def test_an_op_that_mixes_rows_is_named(name, static):
    with pytest.raises(RuntimeWarning, match=f"{name}.*mixes the rows.*whole_batch"):
        step(model_of(MIXING[name]), random_batch(8), static, towers=2)


def test_a_model_for_one_shard_size_keeps_the_mean_over_towers_with_a_warning():
    model_fn = model_of(lambda z, y, *_: total(tf.reshape(z - y, [4]) ** 2) / 4)
    batch = random_batch(8)
    with graphs.new_graph(), pytest.warns(RuntimeWarning, match="whole static batch"):
        replicated = eh.replicate_model_fn(model_fn, devices=graphs.cpus(2))
        spec = replicated(*tf.nest.map_structure(tf.constant, batch), TRAIN)
        with graphs.session() as session:
            _, loss = session.run([spec.train_op, spec.loss])
    assert_close(loss, step(model_of(keras_loss), batch)["loss"])
