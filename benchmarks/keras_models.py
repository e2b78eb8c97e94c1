"""Models and their batches, which are the same on any backend of Keras 3."""

import keras
import numpy as np
import tensorflow as tf

CLASSES, WORDS, LENGTH, WIDTH, ROWS = 10, 1000, 64, 128, 32


class Seeded(keras.initializers.Initializer):
    """Keras's own initializers draw other numbers on each backend."""

    def __call__(self, shape, dtype=None):
        values = np.random.default_rng(shape).normal(0, 0.05, shape)
        return keras.ops.convert_to_tensor(np.float32(values))


def transformer(dropout):
    """Two blocks, with dropout wherever BERT has it."""
    layers, start = keras.layers, {"kernel_initializer": Seeded()}
    words = keras.Input([LENGTH], dtype="int32")
    x = layers.Dropout(dropout)(layers.Embedding(WORDS, WIDTH, Seeded())(words))
    for _ in range(2):
        attended = layers.MultiHeadAttention(4, WIDTH // 4, dropout=dropout, **start)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(dropout)(attended))
        wide = layers.Dense(4 * WIDTH, "gelu", **start)(x)
        x = layers.LayerNormalization()(
            x + layers.Dropout(dropout)(layers.Dense(WIDTH, **start)(wide))
        )
    pooled = layers.GlobalAveragePooling1D()(x)
    return keras.Model(words, layers.Dense(CLASSES, name="last", **start)(pooled))


def convolutional(dropout):
    layers, start = keras.layers, {"kernel_initializer": Seeded()}
    x = images = keras.Input([32, 32, 3])
    for filters in (32, 64, 128):
        x = layers.BatchNormalization()(layers.Conv2D(filters, 3, padding="same", **start)(x))
        x = layers.MaxPooling2D()(layers.ReLU()(x))
    pooled = layers.Dropout(dropout)(layers.GlobalAveragePooling2D()(x))
    return keras.Model(images, layers.Dense(CLASSES, name="last", **start)(pooled))


MODELS = {"transformer": transformer, "convolutional": convolutional}


def batches(name):
    rng, count = np.random.default_rng(0), 8 * ROWS
    words = np.int32(rng.integers(WORDS, size=(count, LENGTH)))
    x = words if name == "transformer" else np.float32(rng.normal(size=(count, 32, 32, 3)))
    rows = tf.data.Dataset.from_tensor_slices((x, np.int32(rng.integers(CLASSES, size=count))))
    return rows.repeat().batch(ROWS, drop_remainder=True).prefetch(2)
