"""Training steps: through the runner, and on towers."""

import tempfile
import time

import numpy as np
import tensorflow as tf

import estimator_heads as eh
from benchmarks import data
from benchmarks.race import FLOOR, HAS_ESTIMATOR, OURS, Contender, Race, repeating

v1 = tf.compat.v1
CLASSES, WARM_UP, STEPS = 10, 100, 2000


def network(x, widths):
    rng = np.random.default_rng(0)
    with v1.variable_scope("network", reuse=v1.AUTO_REUSE):
        for index, width in enumerate([*widths, CLASSES]):
            start = rng.normal(0, x.shape[1] ** -0.5, (x.shape[1], width)).astype(np.float32)
            x = x @ v1.get_variable(f"kernel{index}", initializer=start)
            x = tf.tanh(x) if index < len(widths) else x
    return x


def optimizer():
    return v1.train.GradientDescentOptimizer(0.01)


def model_with_head(widths):
    def model_fn(features, labels, mode):
        logits = network(features, widths)
        head = eh.MultiClassHead(CLASSES)
        return head.create_estimator_spec(features, mode, logits, labels, optimizer())

    return model_fn


def bare_model(widths, devices):
    """Equal shards, and no head."""

    def model_fn(features, labels, mode):
        shards = zip(devices, *(tf.split(x, len(devices)) for x in (features, labels)), strict=True)
        losses = []
        for device, x, y in shards:
            with tf.device(device):
                logits = network(x, widths)
                losses.append(tf.nn.sparse_softmax_cross_entropy_with_logits(y[:, 0], logits))
        loss = tf.reduce_mean(losses)
        step = optimizer().minimize(loss, colocate_gradients_with_ops=True)
        return eh.EstimatorSpec(mode, loss=loss, train_op=step)

    return model_fn


def input_fn(rows, width):
    x, y = data.multi_class(rows, width)
    return lambda: tf.data.Dataset.from_tensors((x, y % CLASSES)).repeat()


def in_a_session(model_fn, rows, width, cpus=1, steps=1):
    """A contender that runs a train op with no Estimator, and answers after `steps` steps."""
    with tf.Graph().as_default():
        v1.train.create_global_step()
        batch = v1.data.make_one_shot_iterator(input_fn(rows, width)()).get_next()
        train_op, last = model_fn(*batch, "train").train_op, v1.trainable_variables()[-1]
        session = v1.Session(config=v1.ConfigProto(device_count={"CPU": cpus}))
        session.run(v1.global_variables_initializer())

    def results():
        for _ in range(steps - 1):
            session.run(train_op)
        return {"last kernel": session.run(last)}

    return repeating(lambda: session.run(train_op), results)


class Stopwatch(v1.train.SessionRunHook):
    def begin(self):
        self.times = []

    def after_run(self, run_context, run_values):
        self.times.append(time.perf_counter())


def in_an_estimator(library, model_fn, source_fn, variable="network/kernel1", config=None):
    def train(steps):
        with tempfile.TemporaryDirectory() as directory:
            estimator, watch = library.Estimator(model_fn, directory, config), Stopwatch()
            estimator.train(source_fn, [watch], steps)
            return {"last kernel": estimator.get_variable_value(variable)}, watch.times

    def seconds():
        _, times = train(WARM_UP + STEPS)
        return (times[-1] - times[-1 - STEPS]) / STEPS

    return Contender(lambda: train(WARM_UP)[0], seconds)


def runner():
    libraries = {OURS: eh, "tf.estimator": tf.estimator} if HAS_ESTIMATOR else {OURS: eh}
    contenders = {
        who: in_an_estimator(library, model_with_head([64]), input_fn(64, 32))
        for who, library in libraries.items()
    }
    contenders[FLOOR] = in_a_session(bare_model([64], ["/cpu:0"]), 64, 32, steps=WARM_UP)
    yield Race("Estimator training step, 32-64-10 network", 1.5, contenders)


def towers():
    widths, devices = [512, 512, 512], ["/cpu:0", "/cpu:1"]
    model_fns = {
        OURS: eh.replicate_model_fn(model_with_head(widths), devices=devices),
        "one device": model_with_head(widths),
        FLOOR: bare_model(widths, devices),
    }
    contenders = {who: in_a_session(fn, 2048, 512, cpus=2) for who, fn in model_fns.items()}
    yield Race("Training step on two towers, 2,048 rows", 1 / 1.15, contenders)
