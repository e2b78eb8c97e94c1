"""One process of a TPU job: `pod_task.py <model_dir> <pipeline> <max_steps> [<signal> <step>]`."""

import json
import os
import sys

import numpy as np
import tensorflow as tf

import estimator_heads as eh
from tests.tpu import programs

directory, pipeline, max_steps, *interruption = sys.argv[1:]
hosted = []


def input_fn(params):
    """This call's part of each whole batch of 8 rows. It starts where the checkpoint is."""
    _, call, calls, _ = params["context"].current_input_fn_deployment()
    done = eh.checkpoints.finding.latest_step(directory)
    rows = tf.data.Dataset.from_tensor_slices(({"x": programs.X}, programs.Y)).repeat()
    parts = rows.skip(8 * done).batch(8 // calls).shard(calls, call).unbatch()
    if max_steps == "uneven":
        parts = parts.take((5 - call) * 8 // calls)
    return parts.batch(params["batch_size"], drop_remainder=True)


class Interrupt(tf.compat.v1.train.SessionRunHook):
    def before_run(self, run_context):
        number, step = map(int, interruption)
        if run_context.session.run(tf.compat.v1.train.get_global_step()) == step:
            os.kill(os.getpid(), number)


def host_call(x, loss):
    return lambda x: tf.numpy_function(hosted.extend, [x], []), [x]


def model_fn(features, labels, mode, params):
    spec = programs.hand_written(0.5, host_call=host_call)(features, labels, mode, params)
    (w,) = tf.compat.v1.trainable_variables()
    # Each process starts from other weights, and only the first one's count.
    start = w.assign(tf.fill([2, 1], 1.0 + process))
    scaffold = tf.compat.v1.train.Scaffold(init_fn=lambda _, session: session.run(start))
    return spec._replace(scaffold_fn=lambda: scaffold)


tpu_config = eh.tpu.TPUConfig(3, per_host_input_for_training=int(pipeline))
config = eh.tpu.RunConfig(tpu_config, save_checkpoints_steps=6)
process = eh.runner.processes.Processes.of_jax().index
sizes = {f"{mode}_batch_size": 8 for mode in ("train", "eval", "predict")}
job = eh.TPUEstimator(model_fn, directory, config, **sizes)
receive = eh.export.build_raw_serving_input_receiver_fn({"x": tf.TensorSpec([None, 2])})
training = eh.TrainSpec(
    input_fn, None if max_steps == "uneven" else int(max_steps), [Interrupt()] * bool(interruption)
)
evaluation = eh.EvalSpec(programs.input_fn, 1, exporters=eh.FinalExporter("final", receive))
eh.train_and_evaluate(job, training, evaluation)
results = {
    "hosted": np.ravel(hosted).tolist(),
    "loss": float(job.evaluate(programs.input_fn, 2, name=f"by_{process}")["loss"]),
    "prediction": next(job.predict(programs.input_fn))["y"].tolist(),
}
job.export_saved_model(f"{directory}/export/by_{process}", receive)
print("RESULTS", json.dumps(results))
