"""Takes one step on a hand-written loss: on one device, on towers or on replicas."""

import warnings

import numpy as np
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.graphs import v1

TRAIN = eh.ModeKeys.TRAIN


def random_batch(rows, seed=0):
    rng = np.random.default_rng(seed)
    features = {"x": rng.normal(size=(rows, 3)), "weight": rng.uniform(0.5, 2, (rows, 1))}
    # Only the first rows are chosen, so that some shards select none.
    features["chosen"] = (np.arange(rows) < max(1, rows // 3))[:, None]
    return tf.nest.map_structure(np.float32, (features, rng.normal(size=(rows, 1))))


def model_of(loss_of, make_step=None):
    """`loss_of(outputs, labels, features, w)` sees `[rows, 1]` outputs of a linear model."""

    def model_fn(features, labels, mode):
        w = v1.get_variable("w", initializer=np.float32([[0.5], [-0.25], [1.0]]))
        with tf.GradientTape() as tape:
            loss = loss_of(features["x"] @ w, labels, features, w)
        if make_step is not None:
            return eh.EstimatorSpec(mode, loss=loss, train_op=make_step(loss, w, tape))
        optimizer = eh.TowerOptimizer(v1.train.GradientDescentOptimizer(0.1))
        step = optimizer.minimize(loss, v1.train.get_global_step())
        return eh.EstimatorSpec(mode, loss=loss, train_op=step)

    return model_fn


def step(model_fn, batch, static=False, towers=1, **options):
    """The loss and the variables after one step. Any warning of ours is an error."""
    if towers > 1:
        model_fn = eh.replicate_model_fn(model_fn, devices=graphs.cpus(towers), **options)
    with graphs.new_graph(), warnings.catch_warnings():
        warnings.filterwarnings("error", category=RuntimeWarning, module="estimator_heads")
        inputs, feed = graphs.placeholders(batch, *([list] if static else []))
        spec = model_fn(*inputs, TRAIN)
        with graphs.session() as session:
            _, loss = session.run([spec.train_op, spec.loss], feed(batch))
            return graphs.variables(session) | {"loss": loss}


def step_on_replicas(model_fn, batch, directory, static=False, on_a_warning="error"):
    """`step`, under a strategy. The first of two replicas gets the larger half of the batch."""
    losses, rows = [], len(batch[1])

    def input_fn():
        return tf.data.Dataset.from_tensor_slices(batch).batch(-(-rows // 2), static)

    config = eh.RunConfig(train_distribute=graphs.mirrored(), checkpoint_save_graph_def=False)
    with warnings.catch_warnings():
        warnings.filterwarnings(on_a_warning, category=RuntimeWarning, module="estimator_heads")
        estimator = eh.Estimator(model_fn, directory, config).train(input_fn, steps=1)
    for file in directory.glob("events.*"):
        events = v1.train.summary_iterator(str(file))
        losses += [v.simple_value for e in events for v in e.summary.value if v.tag == "loss"]
    values = {name: estimator.get_variable_value(name) for name in ("w", "global_step")}
    return values | {"loss": np.float32(losses[0])}
