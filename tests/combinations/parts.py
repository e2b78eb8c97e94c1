"""The data, bodies and optimizers that the routes and the eager oracle have in common."""

import numpy as np
import tensorflow as tf

from tests.stacks import KERAS_3

keras, layers = tf.keras, tf.keras.layers
ROWS, STEPS, RATE = 12, 4, 0.02
_rng = np.random.default_rng(0)
FEATURES = {
    "x": np.float32(_rng.normal(size=(STEPS * ROWS, 3))),
    "ids": np.int32(_rng.integers(0, 5, (STEPS * ROWS, 2))),
    "weight": np.float32(_rng.choice([0, 0.5, 2], (STEPS * ROWS, 1))),
}
LABELS = np.float32(_rng.normal(size=(STEPS * ROWS, 1)))


def rows_of(steps):
    """The features and labels of a range of steps."""
    rows = slice(steps.start * ROWS, steps.stop * ROWS)
    return {key: values[rows] for key, values in FEATURES.items()}, LABELS[rows]


def start(shape, dtype=None):
    """The same values on every route, whatever its seeds."""
    return tf.constant(np.sin(np.arange(1, np.prod(shape) + 1)).reshape(shape) / 2, tf.float32)


class Body(layers.Layer):
    def __init__(self, kind, penalty):
        super().__init__(name="body")
        self.kind, self.penalty = kind, penalty
        on_weights = keras.regularizers.L2(0.05) if penalty == "weights" else None
        self.first = layers.Dense(3, "tanh", kernel_initializer=start, name="first")
        self.first.trainable = kind != "half_frozen"
        self.last = layers.Dense(
            1, kernel_initializer=start, kernel_regularizer=on_weights, name="last"
        )
        if kind == "constrained":
            self.last.kernel_constraint = keras.constraints.MaxNorm(0.5)
        if kind == "normalized":
            self.norm = layers.BatchNormalization(momentum=0.5, synchronized=True, name="norm")
        if kind == "embedding":
            self.table = layers.Embedding(5, 3, embeddings_initializer=start, name="table")
        if kind == "recurrent":
            starts = {"kernel_initializer": start, "recurrent_initializer": start}
            self.cell = layers.GRU(3, name="cell", **starts)

    def call(self, features, training=False):
        hidden = self.first(features["x"])
        if self.kind == "embedding":
            hidden += tf.reduce_sum(self.table(features["ids"]), 1)
        if self.kind == "recurrent":
            hidden = self.cell(hidden[:, :, None])
        if self.kind == "normalized":
            hidden = self.norm(hidden, training=training)
        if self.kind == "shared":
            hidden = self.first(hidden)
        if self.penalty == "activity":
            self.add_loss(0.1 * tf.reduce_mean(hidden**2))
        if self.penalty == "sum_of_rows":
            self.add_loss(0.01 * tf.reduce_sum(hidden**2))
        return self.last(hidden)


def new_optimizer(kind):
    """A Keras optimizer. That for `v1` takes the same steps as the v1 optimizer."""
    sgd, adam = keras.optimizers.SGD, keras.optimizers.Adam
    return {
        "sgd": lambda: sgd(RATE),
        "momentum": lambda: sgd(RATE, 0.9, nesterov=True),
        "adam": lambda: adam(RATE, epsilon=1e-3),
        "clipped": lambda: sgd(RATE, 0.5, global_clipnorm=0.3),
        "decayed": lambda: keras.optimizers.AdamW(RATE, 0.5, epsilon=1e-3),
        "scheduled": lambda: sgd(keras.optimizers.schedules.ExponentialDecay(RATE, 1, 0.5)),
        "loss_scaled": lambda: keras.mixed_precision.LossScaleOptimizer(sgd(RATE, 0.5)),
        "accumulating": lambda: sgd(
            RATE, 0.5, **{"gradient_accumulation_steps": 3} if KERAS_3 else {}
        ),
        "averaging": lambda: sgd(RATE, use_ema=True, ema_momentum=0.5, clipnorm=1.0),
        "v1": lambda: sgd(RATE, 0.5),
        "by_pattern": lambda: {"bias": adam(RATE, epsilon=1e-3), "": sgd(RATE, 0.5)},
    }[kind]()
