"""Linear models reach scikit-learn's fits of its diabetes data."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import optimize
from sklearn import datasets, linear_model, metrics, preprocessing

import estimator_heads as eh

X, Y = datasets.load_diabetes(return_X_y=True)
X, Y = preprocessing.scale(X[:, :4]), Y / 100
DESIGN = np.column_stack([X, np.ones(len(X))]).astype(np.float32)


def fit(head):
    """The predictions at the minimum of the head's loss."""

    def loss_and_gradient(flat):
        weights = tf.constant(flat.reshape(5, -1), tf.float32)
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = head.loss(Y, tf.matmul(DESIGN, weights))
        return float(loss), tape.gradient(loss, weights).numpy().ravel().astype(float)

    start = np.zeros(5 * head.logits_dimension)
    best = optimize.minimize(loss_and_gradient, start, jac=True, method="BFGS").x
    return head.predictions(DESIGN @ best.reshape(5, -1))["predictions"].numpy()


@pytest.mark.parametrize(
    ("head", "power"),
    [(eh.PoissonRegressionHead(), 1), *((eh.TweedieRegressionHead(p), p) for p in (1, 1.5, 2, 3))],
)
def test_generalised_linear_models(head, power):
    theirs = linear_model.TweedieRegressor(power=power, alpha=0, link="log", tol=1e-8).fit(X, Y)
    np.testing.assert_allclose(fit(head)[:, 0], theirs.predict(X), rtol=2e-3)


@pytest.mark.parametrize("power", [1, 1.001, 1.5, 1.999, 2, 3])
def test_the_tweedie_loss_is_the_deviance(power):
    labels = np.where(Y > 1, Y, 0) if power < 2 else Y
    expected = metrics.mean_tweedie_deviance(labels, np.exp(X[:, 0]), power=power)
    assert eh.TweedieRegressionHead(power).loss(labels, X[:, :1]).numpy() == pytest.approx(
        expected, 1e-5
    )


def test_quantile_regression():
    quantiles = [0.1, 0.5, 0.9]
    for quantile, ours in zip(quantiles, fit(eh.QuantileRegressionHead(quantiles)).T, strict=True):
        theirs = linear_model.QuantileRegressor(quantile=quantile, alpha=0).fit(X, Y).predict(X)
        reached, best = (metrics.mean_pinball_loss(Y, p, alpha=quantile) for p in (ours, theirs))
        assert reached == pytest.approx(best, rel=1e-4)
