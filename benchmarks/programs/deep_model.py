"""Times building a train op: its arguments are `ours` or `plain`, and the number of blocks.

Importing the library wraps Keras for good, so each contender needs a process of its own.
"""

import functools
import json
import sys
import time

import tensorflow as tf

v1, layers = tf.compat.v1, tf.keras.layers


def network(features, blocks):
    """The logits, and the variables to train."""
    variables = []
    for _ in range(blocks):
        for layer in (layers.Dense(16), layers.BatchNormalization(), layers.Dropout(0.1)):
            features = layer(features, training=True)
            variables += layer.trainable_variables
    return features, variables


def plain(features, labels, blocks):
    """Keras's update runs in a graph only from a `tf.function`."""
    logits, variables = network(features, blocks)
    sources = v1.trainable_variables()
    gradients = tf.gradients(tf.reduce_mean((logits - labels) ** 2), sources)
    (adam := tf.keras.optimizers.Adam()).build(variables)

    @tf.function(autograph=False)
    def update():
        adam.apply_gradients(list(zip(gradients, variables, strict=True)))

    update()


def with_a_head(eh, features, labels, blocks):
    """The two calls of `keras_graph` are what an Estimator makes around a `model_fn`."""
    with eh.keras_graph.building_a_model("train"):
        logits, _ = network(features, blocks)
        adam = tf.keras.optimizers.Adam()
        spec = eh.RegressionHead(16).create_estimator_spec({}, "train", logits, labels, adam)
        eh.keras_graph.completed(spec)


def main(build, blocks):
    with tf.Graph().as_default():
        v1.train.create_global_step()
        features, labels = (v1.placeholder(tf.float32, [None, 16]) for _ in range(2))
        start = time.perf_counter()
        build(features, labels, blocks)
        seconds = time.perf_counter() - start
        print(json.dumps({"seconds": seconds, "variables": len(v1.trainable_variables())}))


if __name__ == "__main__":
    if sys.argv[1] == "ours":
        import estimator_heads

        main(functools.partial(with_a_head, estimator_heads), int(sys.argv[2]))
    else:
        main(plain, int(sys.argv[2]))
