"""A `loss_fn` or an `inverse_link_fn` on heads whose logits are not their predictions."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

import estimator_heads as eh
from tests.graphs import assert_close

LOGITS = np.array([[-1.0], [0.5], [2.0]], np.float32)


@pytest.mark.parametrize("name", ["SparseCategoricalCrossentropy", "CategoricalCrossentropy"])
@pytest.mark.parametrize("label", range(4))
def test_a_keras_loss_sees_an_ordinal_head_s_classes(name, label):
    passes = special.expit([1.0, 2.0, -1.0])
    probabilities = np.cumprod([1, *passes]) * [*(1 - passes), 1]
    head = eh.OrdinalHead(4, loss_fn=getattr(tf.keras.losses, name)(from_logits=True))
    assert_close(head.loss([label], [[1.0, 2.0, -1.0]]), -np.log(probabilities[label]))


def test_a_function_sees_an_ordinal_head_s_raw_logits():
    head = eh.OrdinalHead(4, loss_fn=lambda labels, logits: tf.reduce_sum(logits, 1))
    assert head.loss([1], [[1.0, 2.0, -1.0]]) == 2


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(
    ("link", "rates"), [(None, np.exp(LOGITS)), (tf.math.softplus, np.logaddexp(0, LOGITS))]
)
def test_a_poisson_head_uses_its_link(link, rates, full):
    counts = np.array([[0.0], [1.0], [4.0]], np.float32)
    head = eh.PoissonRegressionHead(compute_full_loss=full, inverse_link_fn=link)
    stirling = 4 * np.log(4) - 4 + np.log(8 * np.pi) / 2
    expected = (np.sum(rates - counts * np.log(rates)) + full * stirling) / 3
    assert_close(head.loss(counts, LOGITS), expected)
    assert_close(head.predictions(LOGITS)["predictions"], rates)


def probit(logits):
    return tf.math.erfc(-logits / 2**0.5) / 2


@pytest.mark.parametrize(
    ("link", "shares"), [(None, special.expit(LOGITS)), (probit, stats.norm.cdf(LOGITS))]
)
def test_a_logistic_head_uses_its_link(link, shares):
    labels, head = np.array([[0.0], [0.3], [1.0]]), eh.LogisticRegressionHead(inverse_link_fn=link)
    expected = -np.mean(labels * np.log(shares) + (1 - labels) * np.log1p(-shares))
    assert_close(head.loss(labels, LOGITS), expected)
    assert_close(head.predictions(LOGITS)["predictions"], shares)


@pytest.mark.parametrize("kind", [eh.PoissonRegressionHead, eh.LogisticRegressionHead])
def test_a_link_that_leaves_its_range_gives_nan_unless_the_row_is_masked(kind):
    head = kind(weight_column="w", inverse_link_fn=tf.identity)
    logits = tf.constant([[-1.0], [0.5]])
    assert np.isnan(head.loss([0.0, 1.0], logits, {"w": [1.0, 1.0]}))
    with tf.GradientTape() as tape:
        tape.watch(logits)
        loss = head.loss([0.0, 1.0], logits, {"w": [0.0, 1.0]})
    assert np.isfinite([loss, *tape.gradient(loss, logits)[:, 0]]).all()


def test_a_keras_loss_of_predictions_beside_a_link_is_warned_of():
    with pytest.warns(RuntimeWarning, match="loss_fn is given the logits, got Poisson"):
        eh.PoissonRegressionHead(loss_fn=tf.keras.losses.Poisson())
