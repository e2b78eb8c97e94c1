import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import estimator_heads as eh
from tests.export.serving_rules import examples, served
from tests.heads.catalog import CASES
from tests.stacks import HAS_ESTIMATOR, KERAS_3_6_OR_7
from tests.training.models import KERNEL, compiled, data, keras, linear, mirrored, two_heads

X = data(4)[0]
RAW = eh.export.build_raw_serving_input_receiver_fn({"x": tf.TensorSpec([None, 3])})


def parsing(width=3):
    spec = {"x": tf.io.FixedLenFeature([width], tf.float32)}
    return eh.export.build_parsing_serving_input_receiver_fn(spec)


def binary():
    return eh.training.HeadModel(linear(KERNEL[:, :1]), eh.BinaryClassHead("w", None, ["no", "sí"]))


@pytest.mark.tf_keras
def test_methods_and_values(tmp_path):
    directory = binary().export_saved_model(tmp_path, parsing())
    with served(directory) as model:
        methods = {name: model.method(name) for name in model.signatures}
        results = model.check({"examples": examples(x=X)})
    assert methods == {
        "serving_default": "classify",
        "classification": "classify",
        "regression": "regress",
        "predict": "predict",
    }
    chance = special.expit(X @ KERNEL[:, :1])
    np.testing.assert_allclose(results["regression"]["outputs"], chance, 1e-5)
    np.testing.assert_allclose(
        results["serving_default"]["scores"], np.c_[1 - chance, chance], 1e-5
    )
    assert results["serving_default"]["classes"].tolist() == [[b"no", "sí".encode()]] * 4


def described(signatures):
    def side(infos):
        return {key: (info.dtype, str(info.tensor_shape)) for key, info in infos.items()}

    return {k: (s.method_name, side(s.inputs), side(s.outputs)) for k, s in signatures.items()}


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if case.id in ("multi_class", "regression", "multi_head")],
    ids=lambda case: case.id,
)
def test_signatures_equal_an_estimators(case, tmp_path):
    """On TensorFlow 2.15 the real `Estimator` is the judge."""
    head, logits = case.make(words=bool(case.classes)), case.sample(3).logits
    width = head.logits_dimension

    def model_fn(features, mode):
        bias = tf.compat.v1.get_variable("bias", initializer=0.0)
        return head.create_estimator_spec(features, mode, features["x"] + bias)

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.train.create_global_step()
        tf.compat.v1.get_variable("bias", initializer=0.0)
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.train.Saver().save(session, str(tmp_path / "model.ckpt"), 0)
    estimator = (tf.estimator.Estimator if HAS_ESTIMATOR else eh.Estimator)(model_fn, str(tmp_path))
    model = eh.training.HeadModel(linear(np.eye(width)), head)

    found = []
    for exporter in (estimator, model):
        with served(
            exporter.export_saved_model(str(tmp_path / "served"), parsing(width))
        ) as loaded:
            found.append((described(loaded.signatures), loaded.check({"": examples(x=logits)})))
    (expected_signatures, expected), (signatures, actual) = found
    assert signatures == expected_signatures
    for ours, theirs in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_raw_inputs_alternatives_and_extra_assets(tmp_path):
    def receive():
        fed = tf.compat.v1.placeholder(tf.float32, [None, 3])
        x = fed * 2
        return eh.export.ServingInputReceiver({"x": x}, {"Half x (€)": fed}, {"whole": {"x": x}})

    (tmp_path / "note").write_text("hello")
    extras = {"notes/first": str(tmp_path / "note")}
    directory = binary().export_saved_model(tmp_path / "served", receive, extras)
    with served(directory) as model:
        assert model.method() == "predict"
        assert list(model.signatures["predict"].inputs) == ["Half x (€)"]
        for name, fed in (("serving_default", X / 2), ("whole:predict", X)):
            np.testing.assert_allclose(
                model.call(name, {"": fed})["logits"], X @ KERNEL[:, :1], 1e-5
            )
    assert (tmp_path / directory / "assets.extra/notes/first").read_text() == "hello"


def test_a_sparse_input_stays_one_input(tmp_path):
    def receive():
        fed = tf.compat.v1.sparse_placeholder(tf.float32, [None, 3])
        return eh.export.TensorServingInputReceiver(tf.sparse.to_dense(fed), {"x": fed})

    directory = binary().export_saved_model(tmp_path, receive)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], directory).signature_def[
            "predict"
        ]
        fed = tf.compat.v1.saved_model.get_tensor_from_tensor_info(signature.inputs["x"])
        logits = session.run(signature.outputs["logits"].name, {fed: ([[0, 2]], [2.0], [1, 3])})
    np.testing.assert_allclose(logits, 2 * KERNEL[2:, :1])


_LOAD = """
import sys, tensorflow as tf
sys.modules["estimator_heads"] = None
model = tf.saved_model.load(sys.argv[1])
print(*model.signatures["predict"](word=tf.constant([["B"], ["?"]]))["predictions"].numpy().ravel())
"""


@pytest.mark.tf_keras
@pytest.mark.slow
def test_lookup_tables_load_without_this_package(tmp_path):
    """One table is the receiver's, and one a layer's, from a file that is then removed."""
    (tmp_path / "words").write_text("a\nb\n")
    word = keras.Input([1], dtype="string", name="word")
    lookup = keras.layers.StringLookup(vocabulary=str(tmp_path / "words"), output_mode="multi_hot")
    dense = keras.layers.Dense(1)
    model = eh.training.HeadModel(keras.Model(word, dense(lookup(word))), eh.RegressionHead())
    dense.set_weights([np.array([[10.0], [20.0], [30.0]]), np.ones(1)])

    def receive():
        fed = tf.compat.v1.placeholder(tf.string, [None, 1])
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["B"], ["b"]), "?")
        return eh.export.ServingInputReceiver({"word": table.lookup(fed)}, {"word": fed})

    directory = model.export_saved_model(tmp_path / "served", receive)
    (tmp_path / "words").unlink()
    with served(directory) as loaded:
        assert loaded.call("predict", {"word": [["B"]]})["predictions"] == 31
    run = subprocess.run([sys.executable, "-c", _LOAD, directory], capture_output=True, text=True)
    assert run.stdout.split() == ["31.0", "11.0"], run.stderr


def test_a_model_from_replicas_serves_on_one_device(tmp_path):
    with mirrored(2).scope():
        layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.5), linear()]
        model = compiled(keras.Sequential([keras.Input([3]), *layers]), two_heads())
    model.train_on_batch(*data(8))
    scale, shift, mean, variance, kernel, bias = (
        variable.numpy() for layer in layers[::2] for variable in layer.weights
    )
    expected = ((X - mean) / np.sqrt(variance + 1e-3) * scale + shift) @ kernel + bias
    with served(model.export_saved_model(tmp_path, RAW)) as loaded:
        predicted = loaded.check({"x": X})["predict"]["b/predictions"]
    np.testing.assert_allclose(predicted, expected[:, 1:], atol=1e-5)


def test_an_interrupted_export_leaves_only_the_earlier_one(tmp_path, monkeypatch):
    model, save = binary(), tf.saved_model.save
    earlier = model.export_saved_model(tmp_path, RAW)

    def interrupted(*arguments):
        save(*arguments)
        assert [name for name in os.listdir(tmp_path) if name.isdecimal()] == [version]
        raise KeyboardInterrupt

    version = os.path.basename(earlier)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tf.saved_model, "save", interrupted)
        model.export_saved_model(tmp_path, RAW)
    assert os.listdir(tmp_path) == [version]
    with served(earlier) as loaded:
        logits = loaded.call("predict", {"x": X})["logits"]
    np.testing.assert_allclose(logits, X @ KERNEL[:, :1], 1e-5)
    assert int(os.path.basename(model.export_saved_model(tmp_path, RAW))) > int(version)


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match="call the model before exporting"):
        compiled(keras.layers.Dense(2), two_heads()).export_saved_model(tmp_path, RAW)
    with pytest.raises(TypeError, match="serving_input_receiver_fn must be a function"):
        binary().export_saved_model(tmp_path, {"x": tf.TensorSpec([None, 3])})
    assert os.listdir(tmp_path) == []


@pytest.mark.skipif(KERAS_3_6_OR_7, reason="their export takes no input_signature")
@pytest.mark.parametrize("declares_its_input", [False, True])
def test_keras_s_own_export_serves_the_logits_after_fit(tmp_path, declares_its_input):
    dense, x = tf.keras.layers.Dense(1), np.float32([[1, 2], [3, 4], [5, 6]])
    body = tf.keras.Sequential([tf.keras.Input([2]), dense]) if declares_its_input else dense
    (model := eh.training.HeadModel(body, eh.BinaryClassHead())).compile("sgd")
    model.fit(x[:2], np.array([0, 1]), verbose=0)
    model.export(str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.serve(x), model(x), 1e-6)
