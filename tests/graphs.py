"""Runs specs in a bare v1 session, and gives the Estimator of this stack."""

import contextlib

import numpy as np
import tensorflow as tf

import estimator_heads as eh
from tests.stacks import HAS_ESTIMATOR, LOGICAL_CPUS

v1 = tf.compat.v1
SESSION_CONFIG = v1.ConfigProto(device_count={"CPU": LOGICAL_CPUS})


def cpus(count):
    return [f"/cpu:{index}" for index in range(count)]


def mirrored(count=2):
    # The default collectives of two strategies in one process mistake each other's shapes.
    return tf.distribute.MirroredStrategy(cpus(count), tf.distribute.ReductionToOneDevice())


def estimator(model_fn, directory, params=None, **config):
    """The real Estimator on 2.15, ours after it."""
    module = tf.estimator if HAS_ESTIMATOR else eh
    config = module.RunConfig(session_config=SESSION_CONFIG, **config)
    return module.Estimator(model_fn, str(directory), config, params)


def batches(features, labels, repeat=True):
    """An input_fn of one batch."""
    return lambda: tf.data.Dataset.from_tensors((features, labels)).repeat(None if repeat else 1)


@contextlib.contextmanager
def new_graph():
    tf.keras.backend.clear_session()
    with tf.Graph().as_default() as graph:
        v1.train.get_or_create_global_step()
        yield graph


@contextlib.contextmanager
def session():
    with v1.Session(config=SESSION_CONFIG) as opened:
        opened.run(v1.global_variables_initializer())
        opened.run([v1.local_variables_initializer(), v1.tables_initializer()])
        yield opened


def placeholders(values, shape=lambda shape: [None, *shape[1:]]):
    """Placeholders like a nest of arrays, and a function that makes a feed of another such nest."""

    def like(value):
        value = np.asarray(value)
        dtype = tf.string if value.dtype.kind in "OU" else value.dtype
        return v1.placeholder(dtype, shape(value.shape) if value.ndim else [])

    tensors = tf.nest.map_structure(like, values)
    return tensors, lambda fed: dict(
        zip(tf.nest.flatten(tensors), tf.nest.flatten(fed), strict=True)
    )


def cut_at_run_time(function):
    """Compiles a function of batches with XLA, which learns their size only when it runs.

    That is how `TPUStrategy` hands over a short batch. Here the padding repeats the first rows.
    """

    def call(*batch):
        rows = len(tf.nest.flatten(batch)[0])
        padded = tf.nest.map_structure(lambda x: tf.concat([x, x[:3]], 0), batch)

        @tf.function(jit_compile=True, autograph=False)
        def compiled(padded, is_real):
            return function(*tf.nest.map_structure(lambda x: tf.boolean_mask(x, is_real), padded))

        return compiled(padded, tf.range(len(tf.nest.flatten(padded)[0])) < rows)

    return call


def variables(opened):
    """The values of all that a checkpoint would hold."""
    return opened.run({variable.op.name: variable for variable in v1.global_variables()})


def evaluate(opened, pairs, feeds):
    for feed in feeds:
        opened.run([update for _, update in pairs.values()], feed)
    return opened.run({key: value for key, (value, _) in pairs.items()})


def assert_close(actual, expected, tolerance=1e-5, nan_expected=False):
    """Compares arrays, or dicts of them, strings included.

    Two sides that both went wrong would agree on NaN, so it fails unless it is `nan_expected`.
    """
    if isinstance(expected, dict):
        assert set(actual) == set(expected)
    else:
        actual, expected = {"": actual}, {"": expected}
    for key, wanted in expected.items():
        got, wanted = np.asarray(actual[key]), np.asarray(wanted)
        assert got.shape == wanted.shape, key
        if wanted.dtype.kind in "OSU":
            np.testing.assert_array_equal(got, wanted, err_msg=str(key))
        else:
            np.testing.assert_allclose(got, wanted, tolerance, tolerance, nan_expected, str(key))
