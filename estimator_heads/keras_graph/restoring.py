"""Restores a checkpoint into a graph that has Keras in it."""

import tensorflow as tf

from estimator_heads import graphs
from estimator_heads.compat import graph_internals
from estimator_heads.compat.patching import Function
from estimator_heads.keras_graph import averages
from estimator_heads.keras_graph import record as records


def restore(
    original: Function, saver: tf.compat.v1.train.Saver, sess: tf.compat.v1.Session, save_path: str
) -> None:
    """Wraps `Saver.restore`, which in an Estimator's graph does two things more.

    State that a checkpoint may well lack starts afresh, such as the seeds of dropout, which Keras 2
    did not have. Outside training, weights are replaced with their moving averages.
    """
    record = None if sess is None else records.of_graph(sess.graph)
    if record is None or record.mode is None or not tf.io.gfile.exists(f"{save_path}.index"):
        original(saver, sess, save_path)
        return
    fresh = list(record.unrestored_variables)
    if record.optional_variables:
        has = tf.train.load_checkpoint(save_path).has_tensor
        fresh += [v for v in record.optional_variables if not has(graphs.checkpoint_name(v))]
    if fresh:
        saver = graph_internals.saver_without(saver, sess.graph, fresh)
        sess.run([part.initializer for variable in fresh for part in graphs.parts(variable)])
    original(saver, sess, save_path)
    if record.mode != "train":
        averages.load_into_weights(sess, save_path)
