"""Programs that know nothing of this library: `guest_programs.py alone|imported|used`.

It prints what each gives, or the error that it raises.
"""

import copy
import inspect
import json
import re
import sys
import tempfile

import numpy as np
import tensorflow as tf

v1, keras, layers = tf.compat.v1, tf.keras, tf.keras.layers
X = np.float32([[1, 0], [0, 3]])


def in_a_session(build):
    def program():
        with tf.Graph().as_default(), v1.Session() as session:
            return build(session)

    return program


def dense():
    (layer := layers.Dense(1, kernel_initializer="ones"))(tf.constant(X))
    return layer


def started(session):
    session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])


def get_weights(session):
    layer = dense()
    started(session)
    session.run(v1.trainable_variables()[0].assign([[5.0], [6.0]]))
    return layer.get_weights()


def set_weights(session):
    layer = dense()
    started(session)
    layer.set_weights([np.float32([[2], [3]]), np.float32([4])])
    return session.run(v1.trainable_variables())


def scaffold():
    with tf.Graph().as_default():
        dense().set_weights([np.float32([[2], [3]]), np.float32([4])])
        with v1.train.MonitoredSession() as session:
            return session.run(v1.trainable_variables())


def comparison(session):
    answers = []
    layers.Lambda(lambda x: answers.append(str(x == 0)) or x, (2,))(tf.constant(X))
    return answers


def branching(session):
    class Branching(layers.Layer):
        def call(self, x):
            return x if tf.reduce_sum(x) > 0 else -x

    return session.run(Branching()(tf.constant(X)))


def ops_of_layers(session):
    model = keras.Sequential([layers.Embedding(4, 2), layers.Dropout(0.5), layers.LSTM(2)])
    hidden = model(tf.constant([[1, 2]]), training=True)
    tf.cond(hidden[0, 0] > 0, lambda: layers.ReLU()(hidden), lambda: hidden)
    layers.BatchNormalization()(hidden, training=True)
    graph = session.graph.as_graph_def()
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    return sorted((node.op, len(node.input)) for node in nodes)


def metric(session):
    mean = keras.metrics.Mean()
    return [type(each).__name__ for each in (mean.update_state([1.0]), mean.result())]


def optimizer(session):
    w = tf.Variable(1.0)
    return type(keras.optimizers.SGD().apply_gradients([(tf.constant(1.0), w)])).__name__


def constraint(session):
    layer = layers.Dense(1, kernel_initializer="ones", kernel_constraint="non_neg")
    step = v1.train.GradientDescentOptimizer(1.0).minimize(tf.reduce_sum(layer(tf.constant(X))))
    started(session)
    session.run(step)
    return session.run(v1.trainable_variables())


def fit():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([layers.Embedding(4, 2), layers.Dropout(0.5), layers.Dense(1)])
    model.compile("adam", "mse")
    return model.fit(X, X[..., None], epochs=2, verbose=0).history["loss"]


def iterations():
    keras.optimizers.SGD().iterations = tf.Variable(3, dtype=tf.int64)


def copies():
    layer = dense()
    return [sorted(vars(each)) for each in (layer, copy.copy(layer), keras.metrics.Mean())]


def signatures():
    kinds = [layers.Layer, layers.Dense, keras.Model, keras.metrics.Metric, keras.metrics.Mean]
    methods = [kind.__init__ for kind in kinds] + [layers.Layer.__call__, tf.GradientTape.gradient]
    found = [*map(inspect.signature, kinds + methods), *map(inspect.getfullargspec, methods)]
    return list(map(str, found))


def outcome(program):
    try:
        return tf.nest.map_structure(lambda value: np.asarray(value).tolist(), program())
    except Exception as error:
        return [type(error).__name__, re.sub(r"0x\w+|_?\d+", "", str(error))[:120]]


if sys.argv[1] != "alone":
    import estimator_heads as eh
if sys.argv[1] == "used":
    from tests.keras_graph.harness import case_a, ones

    eh.Estimator(case_a(), tempfile.mkdtemp()).train(ones, steps=1)
IN_GRAPHS = [get_weights, set_weights, comparison, branching, ops_of_layers, metric, optimizer]
programs = {each.__name__: each for each in (fit, iterations, copies, signatures, scaffold)}
programs |= {each.__name__: in_a_session(each) for each in (*IN_GRAPHS, constraint)}
print(json.dumps({name: outcome(program) for name, program in programs.items()}))
