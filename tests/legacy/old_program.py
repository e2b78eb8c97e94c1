"""A program as it was written for `tf.estimator`, but for the line that calls `install`.

python -m tests.legacy.old_program <model_dir> <max_steps>
"""

import json
import sys

import numpy as np
import tensorflow.compat.v1 as tf

import estimator_heads as eh

eh.install()


def input_fn():
    x = np.linspace(-1, 1, 24, dtype=np.float32).reshape(8, 3) ** 3
    return tf.data.Dataset.from_tensors(({"x": x}, np.sin(3 * x[:, :1]))).repeat()


def model_fn(features, labels, mode):
    keras, training = tf.compat.v2.keras, mode == tf.estimator.ModeKeys.TRAIN
    hidden = keras.layers.Dense(4, "tanh")(features["x"])
    # Keras 3's dropout has state, which an old checkpoint lacks. This one drops nothing.
    hidden = keras.layers.Dropout(1e-9)(hidden, training=training)
    norm = keras.layers.BatchNormalization(momentum=0.5)
    y = keras.layers.Dense(1)(norm(hidden, training=training))
    y *= tf.get_variable("scale", initializer=1.0)
    loss = tf.losses.mean_squared_error(labels, y)
    step = tf.train.MomentumOptimizer(0.02, 0.9).minimize(loss, tf.train.get_global_step())
    train_op = tf.group(step, getattr(norm, "updates", []))
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


if __name__ == "__main__":
    estimator = tf.estimator.Estimator(model_fn, sys.argv[1])
    specs = tf.estimator.TrainSpec(input_fn, int(sys.argv[2])), tf.estimator.EvalSpec(input_fn, 1)
    print(json.dumps(tf.estimator.train_and_evaluate(estimator, *specs)[0], default=float))
