"""Runs one step function eagerly and in a `model_fn`, so that the two can be compared."""

import warnings

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.graphs import assert_close, v1
from tests.stacks import HAS_ESTIMATOR

TRAIN, EVAL, PREDICT = eh.ModeKeys.TRAIN, eh.ModeKeys.EVAL, eh.ModeKeys.PREDICT
layers = tf.keras.layers
QUIET = {"save_summary_steps": 0, "log_step_count_steps": None, "checkpoint_save_graph_def": False}


def ours(model_fn, directory, **config):
    return eh.Estimator(model_fn, directory, eh.RunConfig(**QUIET | config))


def real(model_fn, directory, **config):
    return graphs.estimator(model_fn, directory, **QUIET | config)


def on_towers(model_fn, directory, **config):
    return ours(eh.replicate_model_fn(model_fn, devices=graphs.cpus(2)), directory, **config)


ESTIMATORS = [ours, pytest.param(real, marks=pytest.mark.estimator)]
RUNNERS = [*ESTIMATORS, on_towers]
NATIVE = real if HAS_ESTIMATOR else ours


class Record(v1.train.SessionRunHook):
    """Keeps what some tensors are in each step."""

    def __init__(self, tensors, values):
        self._tensors, self._values = tensors, values

    def before_run(self, run_context):
        return v1.train.SessionRunArgs(self._tensors)

    def after_run(self, run_context, run_values):
        self._values.append(run_values.results)


def each_of(batches):
    """An `input_fn` that gives each entry of the batches once, as features."""
    stacked = tf.nest.map_structure(lambda *parts: np.stack(parts), *batches)
    return lambda: tf.data.Dataset.from_tensor_slices(stacked)


def ones():
    """The input of case A: two rows with x = 1 and y = 0."""
    return tf.data.Dataset.from_tensors(({"x": [[1.0], [1.0]]}, [[0.0], [0.0]])).repeat()


def unit(**options):
    return layers.Dense(1, use_bias=False, kernel_initializer="ones", **options)


def case_a(make_body=unit, optimizer=lambda: tf.keras.optimizers.SGD(0.1), **arguments):
    """logit = w * x from w = 1, under squared error: each step of SGD multiplies w by 0.8."""

    def model_fn(features, labels, mode):
        logits = make_body()(features["x"])
        head = eh.RegressionHead()
        return head.create_estimator_spec(features, mode, logits, labels, optimizer, **arguments)

    return model_fn


def predicted(estimator):
    return float(next(estimator.predict(ones))["predictions"][0])


def state_of(estimator):
    return {name: estimator.get_variable_value(name) for name in estimator.get_variable_names()}


def eagerly(make_step, batches):
    """The outputs of each step, where `make_step()` makes the state and returns the step."""
    tf.keras.utils.set_random_seed(1)
    try:
        step = make_step()
        tensors = [tf.nest.map_structure(tf.constant, batch) for batch in batches]
        return [tf.nest.map_structure(np.array, step(batch)) for batch in tensors]
    finally:
        tf.random.set_seed(None)


def in_a_model_fn(make_step, batches, directory, runner=ours):
    """`eagerly`, in an Estimator that is stopped and resumed before the last two batches."""
    seen = []

    def model_fn(features, mode):
        outputs = tf.nest.map_structure(tf.convert_to_tensor, make_step()(features))
        return eh.EstimatorSpec(
            mode,
            predictions=dict(enumerate(tf.nest.flatten(outputs))),
            loss=tf.constant(0.0),
            train_op=v1.train.get_global_step().assign_add(1),
            training_hooks=[Record(outputs, seen)],
        )

    for part in (batches[:-2], batches[-2:]):
        runner(model_fn, directory, tf_random_seed=1).train(each_of(part))
    return seen


def assert_as_eager(make_step, batches, directory, runner=ours, tolerance=1e-5):
    expected = eagerly(make_step, batches)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The train_op includes no optimizer's step")
        actual = in_a_model_fn(make_step, batches, directory, runner)
    assert len(actual) == len(batches)
    flat = [dict(enumerate(tf.nest.flatten(each))) for each in (actual, expected)]
    assert_close(*flat, tolerance)
