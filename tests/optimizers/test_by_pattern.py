"""`optimizer={pattern: optimizer}`."""

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.training.optimizer_group import OptimizerGroup
from tests import graphs
from tests.graphs import assert_close, v1
from tests.keras_graph import harness
from tests.keras_graph.harness import layers

pytestmark = pytest.mark.tf_keras
optimizers = tf.keras.optimizers
X = np.array([[1.0, 2.0], [-1.0, 0.5], [3.0, 1.0], [0.0, 1.0]], np.float32)
Y = np.array([[1.0], [0.0], [2.0], [-1.0]], np.float32)
NAMES = ["wide/kernel", "wide/bias", "deep/kernel", "deep/bias"]


def wide_and_deep():
    inputs = tf.keras.Input([2])
    parts = [layers.Dense(1, kernel_initializer="ones", name=name) for name in ("wide", "deep")]
    return tf.keras.Model(inputs, layers.Add()([part(inputs) for part in parts])), parts


def ftrl_and_adagrad():
    return {"wide": optimizers.Ftrl(0.1), ".": optimizers.Adagrad(0.2, global_clipnorm=1.0)}


def eager_weights(steps):
    (model, parts), (ftrl, adagrad) = wide_and_deep(), ftrl_and_adagrad().values()
    for _ in range(steps):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(X) - Y) ** 2)
        by_part = tape.gradient(loss, [part.weights for part in parts])
        for optimizer, gradients, part in zip((ftrl, adagrad), by_part, parts, strict=True):
            optimizer.apply_gradients(zip(gradients, part.weights, strict=True))
    return dict(zip(NAMES, [w for part in parts for w in part.get_weights()], strict=True))


def with_head(make):
    def model_fn(features, labels, mode):
        v1.get_variable("unused", initializer=0.0)
        logits = sum(
            layers.Dense(1, kernel_initializer="ones", name=name)(features)
            for name in ("wide", "deep")
        )
        return eh.RegressionHead().create_estimator_spec({}, mode, logits, labels, make())

    return model_fn


def trained(runner, make, directory, steps=(2, 1)):
    estimator = runner(with_head(make), directory)
    for count in steps:
        estimator.train(graphs.batches(X, Y), steps=count)
    assert estimator.get_variable_value("global_step") == sum(steps)
    return {name: estimator.get_variable_value(name) for name in NAMES}


@pytest.mark.parametrize("runner", harness.RUNNERS)
def test_each_variable_gets_the_first_optimizer_that_matches(runner, tmp_path):
    expected = eager_weights(3)
    assert_close(trained(runner, ftrl_and_adagrad, tmp_path), expected)


def test_kinds_mix_and_one_optimizer_may_have_several_patterns(tmp_path):
    def mixed():
        sgd = optimizers.SGD(0.1)
        return {"wide/k": sgd, "deep": lambda: v1.train.GradientDescentOptimizer(0.1), "bias": sgd}

    expected = trained(harness.NATIVE, lambda: optimizers.SGD(0.1), tmp_path / "one")
    assert_close(trained(harness.NATIVE, mixed, tmp_path / "mixed"), expected)


MISTAKES = [
    (["wide"], r"a pattern for every variable.*deep/kernel"),
    (["wide", "deep", "attention"], r"each pattern.*\['attention'\]"),
    ([".", "deep"], r"first to match.*\['deep'\]"),
    (["*"], "must be regular expressions"),
    ([], "number of optimizers"),
]


@pytest.mark.parametrize(("patterns", "message"), MISTAKES)
def test_what_is_left_unmatched_is_an_error(patterns, message, tmp_path):
    with pytest.raises(ValueError, match=f"RegressionHead: .*{message}"):
        trained(harness.ours, lambda: {each: optimizers.SGD() for each in patterns}, tmp_path)


def compiled(optimizer, strategy=None):
    with (strategy or tf.distribute.get_strategy()).scope():
        model = eh.training.HeadModel(wide_and_deep()[0], eh.RegressionHead())
        model.compile(optimizer())
    return model


def weights_of(model):
    parts = [model.body.get_layer(name) for name in ("wide", "deep")]
    return dict(zip(NAMES, [w for part in parts for w in part.get_weights()], strict=True))


def batches(count):
    return tf.data.Dataset.from_tensors((X, Y)).repeat(count)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_head_model_takes_a_dict_too(replicas):
    model = compiled(ftrl_and_adagrad, graphs.mirrored() if replicas == 2 else None)
    model.fit(batches(3), verbose=0, shuffle=False)
    assert_close(weights_of(model), eager_weights(3))
    assert int(model.optimizer.iterations.numpy()) == 3


def test_a_keras_file_and_the_loops_checkpoints_hold_every_optimizer(tmp_path):
    first = compiled(ftrl_and_adagrad)
    checkpoints = eh.training.Checkpoints(first, tmp_path / "loop")
    eh.training.train_epoch(first, batches(2), checkpoints=checkpoints, verbose=False)
    first.save(tmp_path / "model.keras")
    eh.training.Checkpoints(restored := compiled(ftrl_and_adagrad), tmp_path / "loop")
    for model in (restored, tf.keras.models.load_model(tmp_path / "model.keras")):
        eh.training.train_epoch(model, batches(1), verbose=False)
        assert_close(weights_of(model), eager_weights(3))


def test_one_loss_scale_serves_the_whole_dict():
    def scaled():
        return tf.keras.mixed_precision.LossScaleOptimizer(OptimizerGroup(ftrl_and_adagrad()))

    (model := compiled(scaled)).fit(batches(3), verbose=0, shuffle=False)
    assert_close(weights_of(model), eager_weights(3))


@pytest.mark.parametrize(("patterns", "message"), MISTAKES)
def test_a_head_model_names_the_same_mistakes(patterns, message):
    with pytest.raises(ValueError, match=f"HeadModel: .*{message}"):
        compiled(lambda: dict.fromkeys(patterns, "sgd")).fit(batches(1), verbose=0, shuffle=False)


def test_one_learning_rate_for_all_is_refused():
    with pytest.raises(ValueError, match="its own learning rate"):
        compiled(ftrl_and_adagrad).optimizer.learning_rate = 0.1
