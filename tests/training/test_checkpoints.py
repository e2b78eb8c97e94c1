import itertools

import numpy as np
import pytest
import tensorflow as tf

from estimator_heads.training import Checkpoints, train_epoch
from tests.training.models import batched, compiled, data, keras, linear, two_heads

DATASET = batched(data(40), 8)


def with_adam():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dense(2)]
    body = keras.Sequential([keras.Input([3]), *layers])
    return compiled(body, two_heads(), keras.optimizers.Adam(0.05))


def train(model, checkpoints, dataset=DATASET):
    return train_epoch(model, dataset, checkpoints=checkpoints, verbose=False)


def interrupted(batches):
    yield from itertools.islice(DATASET, batches)
    raise KeyboardInterrupt


@pytest.mark.tf_keras
def test_a_restart_ends_where_an_unbroken_run_does(tmp_path):
    unbroken = with_adam()
    for _ in range(3):
        train(unbroken, None)

    model = with_adam()
    checkpoints = Checkpoints(model, tmp_path, every=2, keep=2)
    train(model, checkpoints)
    with pytest.raises(KeyboardInterrupt):
        train(model, checkpoints, interrupted(3))

    model = with_adam()
    checkpoints = Checkpoints(model, tmp_path, every=2, keep=2)
    assert (checkpoints.epoch, checkpoints.batch, model.optimizer.iterations.numpy()) == (1, 2, 7)
    while checkpoints.epoch < 3:
        train(model, checkpoints)

    assert model.optimizer.iterations.numpy() == 15
    for actual, expected in zip(model.get_weights(), unbroken.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert len(list(tmp_path.glob("*.index"))) == 2


def test_going_on_in_the_same_process_repeats_no_batch(tmp_path):
    model = compiled(linear(), two_heads())
    checkpoints = Checkpoints(model, tmp_path, every=2)
    with pytest.raises(KeyboardInterrupt):
        train(model, checkpoints, interrupted(3))
    train(model, checkpoints)
    assert model.optimizer.iterations.numpy() == 5


def test_nan_variables_never_replace_a_checkpoint(tmp_path):
    """The step's own loss is finite; the update that follows it is not."""
    model = compiled(linear(), two_heads())
    checkpoints = Checkpoints(model, tmp_path, keep=1)
    train(model, checkpoints)
    good = model.get_weights()
    model.optimizer.learning_rate = np.nan
    with pytest.raises(FloatingPointError, match=r"kernel.* nothing was saved"):
        train(model, checkpoints, DATASET.take(1))

    restored = compiled(linear(), two_heads())
    assert Checkpoints(restored, tmp_path).epoch == 1
    np.testing.assert_array_equal(restored.get_weights()[0], good[0])


def test_another_models_checkpoint_is_refused(tmp_path):
    Checkpoints(compiled(linear(), two_heads()), tmp_path).save()
    with pytest.raises(ValueError, match="must hold checkpoints of this model"):
        Checkpoints(with_adam(), tmp_path)


@pytest.mark.keras_2
def test_a_legacy_optimizer_resumes(tmp_path):
    def make():
        return compiled(linear(), two_heads(), keras.optimizers.legacy.Adam(0.05))

    first, second = make(), make()
    train(first, Checkpoints(first, tmp_path))
    checkpoints = Checkpoints(second, tmp_path)
    train(first, None), train(second, checkpoints)
    np.testing.assert_allclose(second.get_weights()[0], first.get_weights()[0], atol=1e-6)


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match="must be compiled and built"):
        Checkpoints(compiled(tf.keras.layers.Dense(2), two_heads()), tmp_path)
    model = compiled(linear(), two_heads())
    with pytest.raises(ValueError, match="every must be an integer of at least 1, got 0"):
        Checkpoints(model, tmp_path, every=0)
    checkpoints = Checkpoints(model, tmp_path)
    model.compile("adam")
    with pytest.raises(ValueError, match="checkpoints must be of this model"):
        train(model, checkpoints)


@pytest.mark.tf_keras
def test_statistics_in_a_list_of_layers_are_restored(tmp_path):
    class Body(keras.Model):
        def __init__(self):
            super().__init__()
            layers = keras.layers
            self.blocks = [layers.Normalization(), layers.BatchNormalization(momentum=0.5)]
            self.out = layers.Dense(2)

        def call(self, x, training=None):
            return self.out(self.blocks[1](self.blocks[0](x), training=training))

    x = data(40)[0]
    first, second = (compiled(Body(), two_heads()) for _ in range(2))
    for model, sample in ((first, 3 * x + 1), (second, x)):
        model.body.blocks[0].adapt(sample)
        model(x)
    train(first, Checkpoints(first, tmp_path))
    Checkpoints(second, tmp_path)
    np.testing.assert_array_equal(second(x), first(x))
