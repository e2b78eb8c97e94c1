"""Linear models whose training NumPy can follow, and the two routes that train them."""

import itertools

import numpy as np
import tensorflow as tf
from scipy import special

import estimator_heads as eh

keras = tf.keras
KERNEL = np.array([[0.3, -0.2], [0.1, 0.4], [-0.5, 0.2]], np.float32)
HEAD_WEIGHTS = np.array([2.0, 0.5])


def compiled(body, head, optimizer=None, **options):
    model = eh.training.HeadModel(body, head)
    model.compile(optimizer=optimizer or keras.optimizers.SGD(0.1), **options)
    return model


def linear(kernel=KERNEL, **options):
    """A built `x @ kernel + 0`."""
    inputs = keras.Input([len(kernel)], name="x")
    body = keras.Model(inputs, keras.layers.Dense(kernel.shape[1], **options)(inputs))
    body.set_weights([kernel, np.zeros(kernel.shape[1])])
    return body


def two_heads(weight_column=None):
    options = {"weight_column": weight_column}
    heads = [eh.BinaryClassHead(name="a", **options), eh.RegressionHead(name="b", **options)]
    return eh.MultiHead(heads, HEAD_WEIGHTS)


def data(rows, seed=0):
    """Features, labels for `two_heads`, and weights."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3)).astype(np.float32)
    labels = {"a": (x[:, 0] + rng.normal(size=rows) > 0), "b": x[:, 1] - x[:, 2]}
    labels = {name: column.astype(np.float32) for name, column in labels.items()}
    return x, labels, rng.uniform(0.5, 2, rows).astype(np.float32)


def batched(arrays, size):
    return tf.data.Dataset.from_tensor_slices(arrays).batch(size)


class Reference:
    """`linear` under `two_heads`, trained by SGD at 0.1, in NumPy."""

    def __init__(self, l2=0.0, activity=0.0, clip=np.inf):
        self.kernel, self.bias = KERNEL.astype(float), np.zeros(2)
        self._l2, self._activity, self._clip = l2, activity, clip

    def step(self, x, labels, weights, train=True):
        """The batch's losses, before the update."""
        z, a, b = x @ self.kernel + self.bias, labels["a"], labels["b"]
        each = np.stack([np.logaddexp(0, z[:, 0]) - a * z[:, 0], (z[:, 1] - b) ** 2])
        parts = (each * weights).mean(1)
        penalty = self._l2 * np.sum(self.kernel**2) + self._activity * np.sum(z**2) / len(x)
        if train:
            slopes = np.stack([special.expit(z[:, 0]) - a, 2 * (z[:, 1] - b)], 1)
            slopes = (slopes * weights[:, None] * HEAD_WEIGHTS + 2 * self._activity * z) / len(x)
            gradients = [x.T @ slopes + 2 * self._l2 * self.kernel, slopes.sum(0)]
            kernel, bias = (np.clip(g, -self._clip, self._clip) for g in gradients)
            self.kernel, self.bias = self.kernel - 0.1 * kernel, self.bias - 0.1 * bias
        losses = {"loss": parts @ HEAD_WEIGHTS + penalty, "loss/a": parts[0], "loss/b": parts[1]}
        return losses | ({"regularization_loss/a_b": penalty} if penalty else {})

    def steps(self, arrays, size, train=True):
        """The rows and losses of each batch."""
        batches = batched(arrays, size).as_numpy_iterator()
        return [(len(batch[0]), self.step(*batch, train)) for batch in batches]

    def epoch(self, arrays, size, train=True):
        return by_example(self.steps(arrays, size, train))

    def assert_matches(self, weights, tolerance=1e-5):
        np.testing.assert_allclose(weights[0], self.kernel, atol=tolerance)
        np.testing.assert_allclose(weights[1], self.bias, atol=tolerance)


def by_example(steps):
    rows, losses = zip(*steps, strict=True)
    return {key: np.average([each[key] for each in losses], weights=rows) for key in losses[0]}


def assert_holds(results, expected, tolerance=1e-5):
    for key, value in expected.items():
        np.testing.assert_allclose(results[key], value, tolerance, tolerance, err_msg=key)


class Fit:
    @staticmethod
    def train(model, dataset):
        history = model.fit(dataset, shuffle=False, verbose=0).history
        return {key: value for key, (value,) in history.items()}

    @staticmethod
    def evaluate(model, dataset):
        return model.evaluate(dataset, return_dict=True, verbose=0)


class Loop:
    @staticmethod
    def train(model, dataset):
        return eh.training.train_epoch(model, dataset, verbose=False)

    @staticmethod
    def evaluate(model, dataset):
        return eh.training.evaluate(model, dataset, verbose=False)


ROUTES = [Fit, Loop]


_KEY_BASES = itertools.count(7000)


def mirrored(replicas):
    class MirroredStrategy(tf.distribute.MirroredStrategy):
        # Or the strategies of one process would give different collective ops the same keys.
        _collective_key_base = next(_KEY_BASES)

    return MirroredStrategy([f"CPU:{i}" for i in range(replicas)])


def written(directory):
    """The scalars in a folder of event files, as `{tag: {step: value}}`."""
    found = {}
    for path in sorted(directory.glob("events.*")):
        for event in tf.compat.v1.train.summary_iterator(str(path)):
            for value in event.summary.value:
                is_simple = value.HasField("simple_value")
                number = value.simple_value if is_simple else tf.make_ndarray(value.tensor)
                found.setdefault(value.tag, {})[event.step] = number
    return found


def sparing_adamw():
    """Shrinks all but the biases by 5% a step."""
    optimizer = keras.optimizers.AdamW(0.1, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


def as_tensors(arrays):
    return tf.nest.map_structure(tf.constant, arrays)
