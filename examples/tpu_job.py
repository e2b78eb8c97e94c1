"""A TPUEstimator job on scikit-learn's digits (the UCI set of Alpaydin and Kaynak).

    python examples/tpu_job.py                          # Two shards on the CPU.
    python examples/tpu_job.py --devices=gpu:0,gpu:1
    python examples/tpu_job.py --engine=jax             # A shard on each of JAX's devices.
    python examples/tpu_job.py --nouse_tpu              # No shards.

No TPU or GPU has run this.
"""

import tempfile

import numpy as np
import tensorflow as tf
from absl import app, flags
from sklearn import datasets, model_selection

import estimator_heads as eh

USE_TPU = flags.DEFINE_bool("use_tpu", True, "Whether to run in shards.")
ENGINE = flags.DEFINE_enum("engine", "session", ["session", "jax"], "What runs the shards.")
DEVICES = flags.DEFINE_list("devices", None, "Defaults to two CPUs, or to all of JAX's devices.")
TPU = flags.DEFINE_string("tpu", "", "A remote master, which JAX refuses with advice.")
MODEL_DIR = flags.DEFINE_string("model_dir", None, "Defaults to a new temporary directory.")
STEPS = flags.DEFINE_integer("steps", 400, "How many steps to train for.")

BATCH_SIZE = 64
WORDS = np.array(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])
HEAD = eh.MultiClassHead(10, "weight", WORDS, eh.Reduction.SUM_OVER_WEIGHTS)


def model_fn(features, labels, mode, params):
    hidden = tf.keras.layers.Dense(64, "relu")(features["pixels"] / 16)
    logits = tf.keras.layers.Dense(HEAD.logits_dimension)(hidden)
    return HEAD.create_tpu_estimator_spec(
        features,
        mode,
        logits,
        labels,
        optimizer=lambda: tf.keras.optimizers.Adam(0.01),
        regularization_losses=[eh.l1_l2_penalty(l2=1e-5, exclude=["bias"])],
        summary_dir=params["summary_dir"],
    )


def make_input_fn(pixels, digits, training):
    # A TPU takes whole batches only, so the last one is filled with rows of weight 0.
    padding = 0 if training else -len(digits) % BATCH_SIZE
    features = {
        "pixels": np.pad(pixels, [(0, padding), (0, 0)]).astype(np.float32),
        "weight": np.pad(np.ones(len(digits), np.float32), (0, padding)),
    }
    words = np.pad(WORDS[digits], (0, padding), constant_values="")

    def encode(features, words):
        return features, HEAD.encode_labels(words, features["weight"])

    def input_fn(params):
        rows = tf.data.Dataset.from_tensor_slices((features, words))
        rows = rows.shuffle(len(words), seed=0).repeat() if training else rows
        return rows.batch(params["batch_size"], drop_remainder=True).map(encode)

    return input_fn


def main(_):
    engine = "jax" if TPU.value else ENGINE.value
    devices = DEVICES.value or (["cpu:0", "cpu:1"] if engine == "session" else None)
    where = {"engine": engine, "devices": devices} if USE_TPU.value else {"use_tpu": False}
    model_dir = MODEL_DIR.value or tempfile.mkdtemp()
    params = {"summary_dir": f"{model_dir}/losses"}
    split = model_selection.train_test_split(*datasets.load_digits(return_X_y=True), random_state=0)
    train, test = make_input_fn(*split[0::2], True), make_input_fn(*split[1::2], False)

    print(eh.check_tpu(model_fn, train, params=params))
    estimator = eh.TPUEstimator(
        model_fn,
        model_dir,
        eh.tpu.RunConfig(eh.tpu.TPUConfig(iterations_per_loop=100), master=TPU.value or None),
        params,
        train_batch_size=BATCH_SIZE,
        eval_batch_size=BATCH_SIZE,
        **where,
    )
    estimator.train(train, max_steps=STEPS.value)
    results = estimator.evaluate(test, steps=-(-len(split[3]) // BATCH_SIZE))
    print(f"accuracy: {results['accuracy']:.3f}")
    receive = eh.export.build_raw_serving_input_receiver_fn({"pixels": tf.TensorSpec([None, 64])})
    print("exported to", estimator.export_saved_model(f"{model_dir}/export", receive).decode())


if __name__ == "__main__":
    app.run(main)
