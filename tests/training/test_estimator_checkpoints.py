"""`load_checkpoint` beside the Estimator's own predictions."""

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.training import load_checkpoint

pytestmark = pytest.mark.tf_keras
layers, v1 = tf.keras.layers, tf.compat.v1
IDS = np.random.default_rng(0).integers(5, size=(8, 3))


def input_fn():
    return tf.data.Dataset.from_tensors((IDS, np.float32(IDS[:, :1]))).repeat()


def network(name=None):
    both_ways = layers.Bidirectional(layers.GRU(2, name="gru"), name="both_ways")
    return tf.keras.Sequential(
        [
            layers.Embedding(5, 3, name="words"),
            layers.TimeDistributed(layers.Dense(3, name="step"), name="steps"),
            both_ways,
            layers.BatchNormalization(name="norm"),
            layers.Dropout(0.5),
            layers.Dense(1, name="out"),
        ],
        name=name,
    )


def built(model, batch=IDS):
    model(batch)
    return model


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    def model_fn(features, labels, mode):
        logits = network("old")(features, training=mode == "train")
        optimizer = tf.keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5)
        return eh.RegressionHead().create_estimator_spec(features, mode, logits, labels, optimizer)

    estimator = eh.Estimator(model_fn, tmp_path_factory.mktemp("model")).train(input_fn, steps=3)
    return estimator, next(estimator.predict(input_fn, yield_single_examples=False))["predictions"]


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: eh.training.HeadModel(x, eh.RegressionHead())]
)
def test_the_model_predicts_as_the_estimator_does(trained, wrap):
    model = built(wrap(network("new")))
    assert load_checkpoint(model, trained[0].model_dir) == []
    np.testing.assert_allclose(model(IDS), trained[1], atol=1e-6)


def saved(directory, **shapes):
    """A checkpoint in which the variables are filled with 1, 2 and so on."""
    with tf.Graph().as_default(), v1.Session() as session:
        for value, (name, shape) in enumerate(shapes.items(), 1):
            v1.Variable(tf.fill(shape, float(value)), name=name.replace("__", "/"))
        session.run(v1.global_variables_initializer())
        return v1.train.Saver().save(session, str(directory / "model"))


def dense(*names):
    made = [layers.Dense(2, use_bias=False, name=name) for name in names]
    return built(tf.keras.Sequential(made, name="model"), np.ones((1, 2)))


def test_a_mapping_names_layers_or_weights_and_the_rest_is_returned(tmp_path):
    path = saved(tmp_path, x__kernel=[2, 2], w=[2, 2], deep__c__kernel=[2, 2], a__kernel=[2, 2])
    model = dense("a", "b", "c")
    assert load_checkpoint(model, path, {"a": "x", "b/kernel": "w"}) == ["a/kernel"]
    assert [each[0, 0] for each in model.get_weights()] == [1, 2, 3]
    with pytest.raises(ValueError, match=r"keys of mapping must name .* got 'd'"):
        load_checkpoint(model, path, {"d": "x"})
    with pytest.raises(ValueError, match="b/kernel, as typo/kernel, is missing"):
        load_checkpoint(model, path, {"b": "typo"})


def test_every_fault_is_in_one_error_and_nothing_changes(tmp_path):
    shapes = {"fine__kernel": [2, 2], "x__two__kernel": [2, 2], "y__two__kernel": [2, 2]}
    path = saved(tmp_path, x__wide__kernel=[2, 3], **shapes)
    model = dense("fine", "two", "wide", "absent")
    before = model.get_weights()
    with pytest.raises(ValueError, match="does not fit the model") as error:
        load_checkpoint(model, path)
    for part in (
        "two/kernel is ambiguous, since it could be x/two/kernel or y/two/kernel",
        "wide/kernel, is float32 [2, 3] there, and float32 [2, 2] in the model",
        "absent/kernel is missing",
    ):
        assert part in str(error.value)
    np.testing.assert_array_equal(model.get_weights(), before)


def test_two_layers_do_not_take_one_stored_weight(tmp_path):
    parts = [tf.keras.Sequential([layers.Dense(2, name="a")], name=name) for name in "xy"]
    model = built(tf.keras.Sequential(parts), np.ones((1, 2)))
    with pytest.raises(ValueError, match="ambiguous"):
        load_checkpoint(model, saved(tmp_path, a__kernel=[2, 2], a__bias=[2]))


def test_an_unbuilt_model_and_an_empty_directory_are_refused(trained, tmp_path):
    with pytest.raises(ValueError, match="model must be built"):
        load_checkpoint(tf.keras.Sequential([layers.Dense(1)]), trained[0].model_dir)
    with pytest.raises(ValueError, match="path must hold a checkpoint"):
        load_checkpoint(dense("a"), tmp_path)
    for path in (None, f"{trained[0].latest_checkpoint()}.index", tmp_path / "absent"):
        with pytest.raises(ValueError, match="path must be a model_dir"):
            load_checkpoint(dense("a"), path)


def test_the_averages_of_v1_are_loaded_on_request_and_never_left_in_silence(tmp_path):
    path = saved(tmp_path, a__kernel=[2, 2], a__kernel__ExponentialMovingAverage=[2, 2])
    model = dense("a")
    with pytest.warns(RuntimeWarning, match="pass moving_averages=True"):
        load_checkpoint(model, path)
    assert model.get_weights()[0][0, 0] == 1
    assert load_checkpoint(model, path, moving_averages=True) == []
    assert model.get_weights()[0][0, 0] == 2


def test_a_name_that_holds_another_is_no_slot(tmp_path):
    path = saved(tmp_path, a=[3], out__a__kernel=[2, 2])
    assert load_checkpoint(dense("a"), path) == ["a"]


@pytest.mark.estimator
def test_the_object_checkpoint_of_the_real_model_to_estimator(tmp_path):
    def made():
        return tf.keras.Sequential([layers.Dense(1, name="out", input_shape=[3])])

    model = made()
    model.compile(tf.keras.optimizers.legacy.Adam(0.1), "mse")
    real = tf.keras.estimator.model_to_estimator(model, model_dir=str(tmp_path))
    expected = next(real.train(input_fn, steps=2).predict(input_fn, yield_single_examples=False))
    model = made()
    assert load_checkpoint(model, tmp_path) == []
    np.testing.assert_allclose(model(IDS), expected["out"], atol=1e-6)
