"""Training steps of a `TPUEstimator` on each engine, with the reading of their input."""

import dataclasses
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable

import tensorflow as tf

import estimator_heads as eh
from benchmarks import training
from benchmarks.race import FLOOR, HAS_ESTIMATOR, OURS, Contender, Race

v1 = tf.compat.v1
SMALL = ([64], 64, 32, 100)
ON_JAX = {"devices": ["/cpu:0"], "engine": "jax"}
DROPOUT, _KERAS_LOOP = 0.1, 10


@dataclasses.dataclass
class Job:
    """`kernel` names the variable that is its answer."""

    model_fn: Callable
    dataset_fn: Callable
    rows: int
    loop: int
    kernel: str

    def estimator(self, directory, library=eh.tpu, **options):
        config = library.RunConfig(library.TPUConfig(self.loop))
        return library.TPUEstimator(
            self.model_fn, directory, config, train_batch_size=self.rows, **options
        )

    def train(self, loops, library=eh.tpu, **options):
        """The answer, and the time at which each loop ended."""
        with tempfile.TemporaryDirectory() as directory:
            estimator, watch = self.estimator(directory, library, **options), training.Stopwatch()
            estimator.train(lambda params: self.dataset_fn(), [watch], self.loop * loops)
            calls = len(watch.times) // loops  # Without shards, each step is a call.
            kernel = estimator.get_variable_value(self.kernel)
            return {"last kernel": kernel, "times": watch.times[calls - 1 :: calls]}


def dense_job(widths, rows, width, loop):
    def model_fn(features, labels, mode, params):
        head, logits = eh.MultiClassHead(training.CLASSES), training.network(features, widths)
        return head.create_tpu_estimator_spec({}, mode, logits, labels, training.optimizer())

    kernel = f"network/kernel{len(widths)}"
    return Job(model_fn, training.input_fn(rows, width), rows, loop, kernel)


def keras_job(name, dropout):
    from benchmarks import keras_models  # It needs Keras 3.

    def model_fn(features, labels, mode, params):
        logits = keras_models.MODELS[name](dropout)(features, training=True)
        # With its own epsilon, Adam makes whole steps of rounding errors, and answers would differ.
        head, adam = eh.MultiClassHead(training.CLASSES), tf.keras.optimizers.Adam(epsilon=1e-3)
        return head.create_tpu_estimator_spec({}, mode, logits, labels, adam)

    batches = functools.partial(keras_models.batches, name)
    return Job(model_fn, batches, keras_models.ROWS, _KERAS_LOOP, "last/kernel")


def _contender(train, loop, loops, answer=None):
    """`train` takes a number of loops. So does `answer`, if noise keeps `train` from giving one."""

    def seconds():
        times = train(loops)["times"]  # The first loop also prepares the graph.
        return (times[-1] - times[0]) / (loop * (loops - 1))

    return Contender(lambda: {"last kernel": (answer or train)(1)["last kernel"]}, seconds)


def _here(job, loops, library=eh.tpu, **options):
    return _contender(lambda n: job.train(n, library, **options), job.loop, loops)


def _program(python, name, *arguments):
    command = [python, "-m", f"benchmarks.programs.{name}", *map(str, arguments)]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return json.loads(output.splitlines()[-1])


def tpu_loop():
    job, bare = dense_job(*SMALL), training.bare_model([64], ["/cpu:0"])
    peer = v1.estimator.tpu if HAS_ESTIMATOR else eh.tpu
    for name, jit_compile in (("", False), (", XLA", True)):
        contenders = {
            OURS: _here(job, 20, devices=["/cpu:0"], jit_compile=jit_compile),
            "use_tpu=False": _here(job, 20, peer, use_tpu=False),
            FLOOR: training.in_a_session(bare, 64, 32, steps=100),
        }
        yield Race(f"TPUEstimator step, 100 a call{name}", 2.5, contenders, rounds=7)


def tpu_shards():
    widths, devices = [512, 512, 512], ["/cpu:0", "/cpu:1"]
    job, bare = dense_job(widths, 2048, 512, 5), training.bare_model(widths, devices)
    contenders = {
        OURS: _here(job, 4, devices=devices),
        "one device": _here(job, 4, devices=devices[:1]),
        FLOOR: training.in_a_session(bare, 2048, 512, cpus=2, steps=5),
    }
    yield Race("TPUEstimator step in two shards, 2,048 rows", 1 / 1.15, contenders, rounds=7)


def jax_loop():
    """The peer runs in the Python of TensorFlow 2.15, which `make bench` names."""
    old = functools.partial(_program, os.environ["ESTIMATOR_STACK_PYTHON"], "small_tpu_job")
    contenders = {OURS: _here(dense_job(*SMALL), 100, **ON_JAX), "2.15": _contender(old, 100, 20)}
    yield Race("JAX engine, 32-64-10 network, 100 steps a loop", 10, contenders, rounds=7)


def jax_models():
    def ours(name, **options):
        noisy, plain = (
            functools.partial(keras_job(name, rate).train, **options) for rate in (DROPOUT, 0)
        )
        return _contender(noisy, _KERAS_LOOP, 4, plain)

    def fit(name):
        noisy, plain = (
            functools.partial(_program, sys.executable, "keras_fit", name, rate, _KERAS_LOOP)
            for rate in (DROPOUT, 0)
        )
        return _contender(noisy, _KERAS_LOOP, 4, plain)

    for name, peer, contender in (
        ("transformer", "session engine", ours("transformer", devices=["/cpu:0"])),
        ("transformer", "Keras on JAX", fit("transformer")),
        ("convolutional", "Keras on JAX", fit("convolutional")),
    ):
        contenders = {OURS: ours(name, **ON_JAX), peer: contender}
        yield Race(f"JAX engine, {name} network", 1 / 1.1, contenders, rounds=5)
