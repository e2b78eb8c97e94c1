"""`batch_mean` and `batch_sum`, beside NumPy and one device."""

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.distribute.harness import model_of, random_batch, step, step_on_replicas
from tests.distribute.test_loss_merging import custom_root, total
from tests.distribute.test_replica_losses import assert_same_step, with_tape, with_v1
from tests.graphs import assert_close

VALUES = np.float32([[1, 2, 4], [8, 16, 32], [3, 5, 7]])


@pytest.mark.parametrize(
    ("weights", "each"),
    [
        (None, 1),
        (2.0, 2),
        ([1, 0, 3], [[1], [0], [3]]),
        ([[1], [0], [3]], [[1], [0], [3]]),
        ([[1, 2, 3]], [[1, 2, 3]]),
        (VALUES > 4, VALUES > 4),
        (VALUES[..., None], VALUES),
    ],
)
def test_the_mean_is_numpys(weights, each):
    expected = np.average(VALUES, weights=np.broadcast_to(each, VALUES.shape))
    assert_close(eh.batch_mean(VALUES, weights), expected)


def test_any_type_of_number_and_no_weight_at_all():
    assert_close(eh.batch_mean([True, False, False, False]), 0.25)
    assert_close(eh.batch_sum(tf.fill([4], tf.constant(6e4, tf.float16))), 2.4e5)
    assert eh.batch_sum(np.ones(2)).dtype == tf.float64
    assert_close(eh.batch_mean([np.nan, 2.0], [0, 1]), 2)
    assert_close(eh.batch_mean([1.0, 2.0], [0, 0]), 0)
    assert_close(eh.batch_mean(tf.zeros([0, 2])), 0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((1.0,), "values must be .rows.*got a scalar"),
        ((["a"],), "values must be real numbers, got string"),
        ((tf.ragged.constant([[1.0], []]),), "values must be dense, got a RaggedTensor"),
        ((VALUES, [1, 2]), r"weights must match the first axes of values, \(3, 3\), got \(2,\)"),
        ((VALUES[0], VALUES), "weights must match"),
    ],
)
def test_bad_input_is_named(given, message):
    with pytest.raises(ValueError, match=f"batch_mean: {message}"):
        eh.batch_mean(*given)


DECLARED = {
    "half": lambda z, y, f, w: eh.batch_mean((z - y) ** 2) / 2 + 0.1 * total(w**2),
    "root": lambda z, y, f, w: custom_root(eh.batch_mean((z - y) ** 2, f["chosen"])),
    "ratio": lambda z, y, f, w: eh.batch_sum(z * y) / eh.batch_sum(z**2 + y**2),
    "learnt_weights": lambda z, y, f, w: eh.batch_mean(y, tf.exp(z)),
    "variance": lambda z, y, f, w: eh.batch_mean(tf.function(tf.square)(z - eh.batch_mean(z))),
    "weights": lambda z, y, f, w: eh.batch_mean(z**2) + eh.batch_sum(w**2),
    "beside_a_head": lambda z, y, f, w: eh.RegressionHead().loss(y, z) * 0.5 + eh.batch_sum(z),
    "head": lambda z, y, f, w: eh.RegressionHead().loss(
        y, z, regularization_losses=[eh.batch_sum(z**2)]
    ),
}


def counting(loss_of, calls):
    return lambda *given: calls.append(1) or loss_of(*given)


@pytest.mark.parametrize(("rows", "static"), [(7, True), (2, False)])
@pytest.mark.parametrize("name", DECLARED)
@pytest.mark.sweep
def test_towers_equal_one_device_and_build_no_ghost(name, rows, static):
    calls, batch = [], random_batch(rows)
    found = step(model_of(counting(DECLARED[name], calls)), batch, static, towers=3)
    assert_close(found, step(model_of(DECLARED[name]), batch, static))
    assert len(calls) == 3


@pytest.mark.parametrize(("make_step", "static"), [(with_v1, True), (with_tape, False)])
@pytest.mark.parametrize("name", DECLARED)
@pytest.mark.sweep
def test_replicas_equal_one_device_and_build_no_ghost(name, make_step, static, tmp_path):
    calls, batch = [], random_batch(6 if static else 5)
    model_fn = model_of(counting(DECLARED[name], calls), make_step)
    found = step_on_replicas(model_fn, batch, tmp_path, static)
    assert_same_step(found, step(model_of(DECLARED[name]), batch, static))
    assert len(calls) == 2


OVER_THE_SIZE = {
    "rows": lambda z, y, f, w: eh.batch_sum((z - y) ** 2) / tf.cast(tf.shape(z)[0], tf.float32),
    "entries": lambda z, y, f, w: 1 / f["x"].shape.num_elements() * eh.batch_sum(z * f["x"]),
    "head": lambda z, y, f, w: eh.RegressionHead(loss_reduction="sum").loss(y, z) / int(z.shape[0]),
}


@pytest.mark.parametrize("name", OVER_THE_SIZE)
def test_a_sum_over_the_static_size_is_one_devices(name, tmp_path):
    model_fn, batch = model_of(OVER_THE_SIZE[name]), random_batch(8)
    expected = step(model_fn, batch, static=True)
    assert_close(step(model_fn, batch, static=True, towers=3), expected)
    for make_step in (with_v1, with_tape):
        model_fn = model_of(OVER_THE_SIZE[name], make_step)
        found = step_on_replicas(model_fn, batch, tmp_path / make_step.__name__, static=True)
        assert_same_step(found, expected)


def test_a_penalty_that_the_program_has_scaled_counts_once(tmp_path):
    def loss_of(z, y, f, w):
        return eh.batch_mean(z**2) + tf.nn.scale_regularization_loss(total(w**2))

    found = step_on_replicas(model_of(loss_of, with_tape), random_batch(5), tmp_path)
    assert_same_step(found, step(model_of(loss_of), random_batch(5)))


def test_in_a_loop_of_ones_own_it_is_a_share():
    strategy = graphs.mirrored()
    parts = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(VALUES[context.replica_id_in_sync_group :])
    )
    shares = tf.function(lambda: strategy.run(eh.batch_mean, (parts,)))()
    assert_close(strategy.reduce("sum", shares, None), np.vstack([VALUES, VALUES[1:]]).mean())
