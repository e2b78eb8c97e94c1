import numpy as np
import pytest
import tensorflow as tf

from estimator_heads.leaving.activations import stock_layer_for

pytestmark = pytest.mark.tf_keras
X = np.float32(np.random.default_rng(0).normal(0, 4, (50, 7)))


@pytest.mark.parametrize(
    "activation",
    [
        *(None, "tanh", tf.nn.relu, tf.nn.relu6, tf.nn.leaky_relu, tf.nn.elu, tf.nn.selu),
        *(tf.nn.gelu, tf.nn.swish, tf.sigmoid, tf.nn.softplus, tf.nn.softmax),
        lambda x: tf.maximum(x, 0.01 * x),
    ],
)
def test_the_layer_computes_the_function(activation):
    layer = stock_layer_for(activation)()
    copy = type(layer).from_config(layer.get_config())
    np.testing.assert_allclose(copy(X), tf.keras.activations.get(activation)(X), atol=1e-6)


@pytest.mark.parametrize("activation", [tf.sin, lambda x: tf.nn.gelu(x, approximate=True)])
def test_another_function_is_refused(activation):
    with pytest.raises(ValueError, match="activation_fn must be"):
        stock_layer_for(activation)
