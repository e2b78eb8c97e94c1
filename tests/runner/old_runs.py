"""Programs that start on `tf.estimator` 2.15, and go on wherever this module is run.

python -m tests.runner.old_runs <directory> <run>...
"""

import json
import sys

import numpy as np
import tensorflow as tf

import estimator_heads as eh

v1, keras = tf.compat.v1, tf.keras
KERAS_OPTIONS = {
    "Adadelta": {"learning_rate": 1.0},
    "Adafactor": {},
    "Adagrad": {},
    "Adam": {"amsgrad": True},
    "AdamW": {"use_ema": True, "ema_momentum": 0.5},
    "Adamax": {},
    "Ftrl": {},
    "Lion": {},
    "Nadam": {},
    "RMSprop": {"learning_rate": 0.01, "momentum": 0.5, "centered": True},
    "SGD": {"momentum": 0.9},
}
# A legacy Nadam follows another schedule than Keras 3's, whatever it resumes from.
LEGACY = ["Adadelta", "Adagrad", "Adam", "Adamax", "Ftrl", "RMSprop", "SGD"]
HEADS = ["theirs", "several", "ours", "none"]

# Each is `<head>-<generation>-<optimizer>`.
RUNS = [
    *(f"{head}-{kind}-Adam" for head in HEADS for kind in ("v1", "legacy", "keras")),
    *(f"theirs-legacy-{name}" for name in LEGACY if name != "Adam"),
    *(f"ours-keras-{name}" for name in KERAS_OPTIONS if name != "Adam"),
    "ours-scaled-Adam",
]


def input_fn():
    x = np.linspace(-1, 1, 24, dtype=np.float32).reshape(8, 3) ** 3
    return tf.data.Dataset.from_tensors(({"x": x}, np.sin(3 * x[:, :1]))).repeat()


class Body(keras.Model):
    """Keras 3 names the weights of each of these otherwise than Keras 2 did."""

    def __init__(self):
        super().__init__()
        self.first = keras.layers.TimeDistributed(keras.layers.Dense(2, "tanh"))
        self.last = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(1)])

    def call(self, x):
        return self.last(self.first(x[..., None]))


def make_optimizer(generation, name):
    if generation == "v1":
        return v1.train.AdamOptimizer(0.05)
    is_legacy = generation == "legacy" and not hasattr(keras, "ops")  # Keras 3 has no others.
    kind = getattr(keras.optimizers.legacy if is_legacy else keras.optimizers, name)
    optimizer = kind(**{"learning_rate": 0.05} | KERAS_OPTIONS[name])
    if generation == "scaled":
        return keras.mixed_precision.LossScaleOptimizer(optimizer, dynamic_growth_steps=2)
    return optimizer


def estimator_of(library, run, directory):
    head_kind, generation, name = run.split("-")

    def model_fn(features, labels, mode):
        logits, optimizer = (body := Body())(features["x"]), make_optimizer(generation, name)
        step, weights = v1.train.get_global_step(), body.trainable_weights
        if head_kind == "ours":
            return eh.RegressionHead().create_estimator_spec({}, mode, logits, labels, optimizer)

        def train_op_fn(loss):
            variables = v1.trainable_variables()
            if generation == "v1":
                return optimizer.minimize(loss, step)
            optimizer.iterations = step
            return optimizer.apply_gradients(
                zip(tf.gradients(loss, variables), variables, strict=True)
            )

        if head_kind == "none":
            loss = tf.reduce_mean((logits - labels) ** 2)
            return library.EstimatorSpec(mode, loss=loss, train_op=train_op_fn(loss))
        head, how = library.RegressionHead(name="y"), {"train_op_fn": train_op_fn}
        if head_kind == "several":
            head, labels = library.MultiHead([head]), {"y": labels}
        elif generation == "legacy":
            optimizer.iterations = step
            how = {"optimizer": optimizer, "trainable_variables": weights}
        return head.create_estimator_spec({}, mode, logits, labels, **how)

    config = library.RunConfig(save_summary_steps=0, checkpoint_save_graph_def=False)
    return library.Estimator(model_fn, f"{directory}/{run}", config)


class LastLoss(v1.train.SessionRunHook):
    def before_run(self, run_context):
        return v1.train.SessionRunArgs(run_context.original_args.fetches[1])

    def after_run(self, run_context, run_values):
        self.loss = float(run_values.results)


def loss_at(library, run, directory, step):
    estimator_of(library, run, directory).train(input_fn, [last := LastLoss()], max_steps=step)
    return last.loss


if __name__ == "__main__":
    print(json.dumps({run: loss_at(eh, run, sys.argv[1], 8) for run in sys.argv[2:]}))
