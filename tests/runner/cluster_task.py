"""One task of a test cluster: `python -m tests.runner.cluster_task <scenario> <directory>`."""

import json
import os
import sys
import time
from pathlib import Path

import tensorflow as tf

v1 = tf.compat.v1
scenario, directory = sys.argv[1], Path(sys.argv[2])
if scenario == "synchronous_graph":
    v1.disable_eager_execution()
strategy = tf.distribute.MultiWorkerMirroredStrategy() if scenario.startswith("sync") else None

import estimator_heads as eh  # noqa: E402  A strategy must be made before any op.
from tests.models import catalog  # noqa: E402
from tests.runner import programs  # noqa: E402


class Pause(v1.train.SessionRunHook):
    """Marks that a step ran, and waits at `step` for as long as the file `hold` exists."""

    def __init__(self, name, step):
        self._name, self._step = name, step

    def after_run(self, run_context, run_values):
        step = run_context.session.run(v1.train.get_global_step())
        if step >= self._step:
            (directory / f"{self._name}-{os.getpid()}").touch()
            while (directory / f"hold-{self._name}").exists():
                time.sleep(0.02)


def report(**values):
    print("REPORT", json.dumps(values, default=float))


def synchronous():
    """Worker `i` has the rows `x = [i + 1] * (i + 1)`; worker 1 has fewer batches."""

    def input_fn(input_context):
        index = input_context.input_pipeline_id
        x = [[index + 1.0]] * (index + 1)
        return tf.data.Dataset.from_tensors(({"x": x}, 2 * tf.constant(x))).repeat(9 - 2 * index)

    def model_fn(features, labels, mode):
        tf.keras.layers.BatchNormalization(momentum=0.5)(features["x"], training=True)
        layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", name="line")
        optimizer = tf.keras.optimizers.SGD(programs.RATE)
        head = eh.RegressionHead()
        return head.create_estimator_spec(features, mode, layer(features["x"]), labels, optimizer)

    timing = {"save_checkpoints_secs": 1e-3, "save_summary_steps": 2}
    config = eh.RunConfig(directory / "model", train_distribute=strategy, **timing)
    estimator = eh.Estimator(model_fn, config=config)
    spec = eh.TrainSpec(input_fn, hooks=[Pause(f"worker{config.task_id}", 4)])
    eh.train_and_evaluate(estimator, spec, eh.EvalSpec(input_fn))
    # A second graph on the same strategy, which the chief alone decides to stop.
    stop = eh.early_stopping.make_early_stopping_hook(estimator, lambda: True, None, 1)
    estimator.train(input_fn, [stop])


def asynchronous():
    def model_fn(features, labels, mode):
        spec = programs.line_model(features, labels, mode)
        report(weight_device=v1.trainable_variables()[0].device)
        return spec

    settings = {"save_checkpoints_steps": 10, "experimental_max_worker_delay_secs": 0}
    config = eh.RunConfig(directory / "model", **settings)
    estimator = eh.Estimator(model_fn, config=config)
    pause = Pause(config.task_type, 1 if config.is_chief else 10)
    exporter = eh.FinalExporter("final", programs.line_receiver)
    results, exports = eh.train_and_evaluate(
        estimator,
        eh.TrainSpec(programs.line_input(), 40, [pause]),
        eh.EvalSpec(programs.line_input(), 1, None, None, exporter, 0, 0),
    )
    if config.task_type == "evaluator":
        report(results=results, export=os.fsdecode(exports[0]))
        return
    # Without end, until the chief's hook stops every trainer.
    enough = (directory / "enough").exists
    stop = eh.early_stopping.make_early_stopping_hook(estimator, enough, None, 1)
    while not (directory / "again").exists():
        time.sleep(0.02)
    endless = eh.Estimator(model_fn, config=config.replace(save_checkpoints_steps=10**9))
    endless.train(programs.line_input(), [stop, Pause(f"endless-{config.task_type}", 0)])


def canned():
    estimator = catalog.partitioned(directory / "model")
    spec = eh.TrainSpec(catalog.input_fn, 3)
    eh.train_and_evaluate(estimator, spec, eh.EvalSpec(catalog.input_fn))


{"asynchronous": asynchronous, "canned": canned}.get(scenario, synchronous)()
