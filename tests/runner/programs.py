"""Small models for the runner's tests, and what NumPy says that they learn."""

import numpy as np
import tensorflow as tf

import estimator_heads as eh

v1 = tf.compat.v1
X, Y = [[1.0], [3.0]], [[2.0], [6.0]]
RATE = 0.01


def line_input(batches=None):
    return lambda: tf.data.Dataset.from_tensors(({"x": X}, Y)).repeat(batches)


def line_model(features, labels, mode):
    """`y = w * x` from `w = 0`, with a mean squared error and plain gradient descent."""
    y = features["x"] * v1.get_variable("w", [], initializer=tf.zeros_initializer())
    if mode == eh.ModeKeys.PREDICT:
        return eh.EstimatorSpec(mode, {"y": y, "x": features["x"]})
    loss = tf.reduce_mean(tf.square(y - labels))
    train_op = v1.train.GradientDescentOptimizer(RATE).minimize(loss, v1.train.get_global_step())
    return eh.EstimatorSpec(mode, y, loss, train_op, {"mean": v1.metrics.mean(y)})


def line_with(**fields):
    """`line_model` with some fields of its spec replaced by functions of that spec."""

    def model_fn(features, labels, mode):
        spec = line_model(features, labels, mode)
        return spec._replace(**{name: make(spec) for name, make in fields.items()})

    return model_fn


def line_weight(steps):
    """The gradient is `10 * (w - 2)`, so each step closes a tenth of the gap."""
    return 2 - 2 * 0.9**steps


def line_loss(steps):
    return 5 * (2 - line_weight(steps)) ** 2


def descend(batches):
    """The weight of `line_model` after a step on each batch of `x`, where `y = 2 * x`."""
    w = 0.0
    for x in batches:
        w -= RATE * 2 * np.mean(np.square(x)) * (w - 2)
    return w


def line_receiver():
    x = v1.placeholder(tf.float32, [None, 1])
    return eh.export.ServingInputReceiver({"x": x}, {"x": x})


def serve(directory, **inputs):
    signature = tf.saved_model.load(directory).signatures["serving_default"]
    outputs = signature(**{name: tf.constant(value) for name, value in inputs.items()})
    return {name: tensor.numpy() for name, tensor in outputs.items()}


def variables(estimator):
    return {name: estimator.get_variable_value(name) for name in estimator.get_variable_names()}


def scalars(directory, tag):
    """The values of a summary by step."""
    return {
        event.step: value.simple_value
        for file in sorted(directory.glob("events.*"))
        for event in v1.train.summary_iterator(str(file))
        for value in event.summary.value
        if value.tag == tag
    }


class Record(v1.train.SessionRunHook):
    """Keeps the value of a tensor at each step."""

    def __init__(self, tensor, values):
        self._tensor, self.values = tensor, values

    def before_run(self, run_context):
        return v1.train.SessionRunArgs(self._tensor)

    def after_run(self, run_context, run_values):
        self.values.append(run_values.results)
