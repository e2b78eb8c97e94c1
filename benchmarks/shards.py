"""Training steps of a `TPUEstimator`: many in one call, and in two shards."""

import tempfile

import tensorflow as tf

import estimator_heads as eh
from benchmarks import training
from benchmarks.race import FLOOR, HAS_ESTIMATOR, OURS, Contender, Race

v1 = tf.compat.v1


def _job(library, widths, rows, width, loop, loops, **options):
    def model_fn(features, labels, mode, params):
        head, logits = eh.MultiClassHead(training.CLASSES), training.network(features, widths)
        return head.create_tpu_estimator_spec({}, mode, logits, labels, training.optimizer())

    def train(steps):
        config, watch = library.RunConfig(library.TPUConfig(loop)), training.Stopwatch()
        with tempfile.TemporaryDirectory() as directory:
            job = library.TPUEstimator(
                model_fn, directory, config, train_batch_size=rows, **options
            )
            job.train(lambda params: training.input_fn(rows, width)(), [watch], steps)
            return {"last kernel": job.get_variable_value(f"network/kernel{len(widths)}")}, watch

    def seconds():
        times = train(loop * loops)[1].times
        warm = len(times) // loops - 1  # The first loop also prepares the graph.
        return (times[-1] - times[warm]) / (loop * (loops - 1))

    return Contender(lambda: train(loop)[0], seconds)


def tpu_loop():
    small = ([64], 64, 32, 100, 20)
    bare = training.bare_model([64], ["/cpu:0"])
    peer = v1.estimator.tpu if HAS_ESTIMATOR else eh.tpu
    for name, jit_compile in (("", False), (", XLA", True)):
        contenders = {
            OURS: _job(eh.tpu, *small, devices=["/cpu:0"], jit_compile=jit_compile),
            "use_tpu=False": _job(peer, *small, use_tpu=False),
            FLOOR: training.in_a_session(bare, 64, 32, steps=100),
        }
        yield Race(f"TPUEstimator step, 100 a call{name}", 2.5, contenders, rounds=7)


def tpu_shards():
    widths, devices = [512, 512, 512], ["/cpu:0", "/cpu:1"]
    large, bare = (widths, 2048, 512, 5, 4), training.bare_model(widths, devices)
    contenders = {
        OURS: _job(eh.tpu, *large, devices=devices),
        "one device": _job(eh.tpu, *large, devices=devices[:1]),
        FLOOR: training.in_a_session(bare, 2048, 512, cpus=2, steps=5),
    }
    yield Race("TPUEstimator step in two shards, 2,048 rows", 1 / 1.15, contenders, rounds=7)
