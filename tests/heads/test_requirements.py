"""The branch that reports a fault survives what TensorFlow does to a graph afterwards."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import estimator_heads as eh
from tests.graphs import assert_close

HEAD = eh.BinaryClassHead("w", label_vocabulary=["no", "yes"])
LOGITS = tf.constant([[1.0], [2.0], [3.0]])
LOSS = np.mean(np.logaddexp(0, [-1, 2, -3]))


def loss(labels, logits):
    return HEAD.loss(labels, logits, {"w": tf.ones_like(logits)})


@pytest.mark.parametrize(
    ("good", "bad", "quoted"),
    [([1.0, 0, 1], [1.0, 7, 1], "7"), (["yes", "no", "yes"], ["yes", "nay", "no"], "nay")],
)
def test_gradients_of_each_example_can_be_vectorized(good, bad, quoted):
    def gradient(example):
        label, logit = example
        return tf.gradients(loss(label[None], logit[None]), logit)[0]

    each = tf.function(
        lambda labels: tf.vectorized_map(gradient, (labels, LOGITS)), autograph=False
    )
    assert_close(each(tf.constant(good)), special.expit(LOGITS.numpy()) - [[1], [0], [1]])
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"labels must be .*{quoted}"):
        each(tf.constant(bad))


def test_a_finished_function_can_be_compiled_or_saved(tmp_path):
    good, bad, module = tf.constant([1.0, 0, 1]), tf.constant([1.0, 7, 1]), tf.Module()
    module.loss = tf.function(loss)
    finished = module.loss.get_concrete_function(good, LOGITS)
    compiled = tf.function(lambda labels: finished(labels, LOGITS), jit_compile=True)
    assert_close(compiled(good), LOSS)
    assert np.isnan(compiled(bad))
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert_close(loaded.loss(good, LOGITS), LOSS)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"from 0 to 1, got\] \[7"):
        loaded.loss(bad, LOGITS)
