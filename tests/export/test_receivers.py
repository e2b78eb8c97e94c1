"""Receivers of more than dense numbers, and converters that know fewer ops than a server."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests.graphs import v1

raw = eh.export.build_raw_serving_input_receiver_fn


def exported(directory, receiver_fn, to_rows, head=None):
    head = head or eh.RegressionHead()

    def model_fn(features, labels, mode):
        rows = features if mode == "train" else to_rows(features)
        logits = rows * v1.get_variable("w", initializer=tf.range(1.0, 1 + head.logits_dimension))
        optimizer = v1.train.GradientDescentOptimizer(0.0)
        return head.create_estimator_spec({}, mode, logits, labels, optimizer)

    estimator = eh.Estimator(model_fn, directory)
    estimator.train(lambda: (tf.ones([1, 1]), tf.ones([1, 1], tf.int32)), steps=1)
    return estimator.export_saved_model(directory, receiver_fn).decode()


@pytest.mark.parametrize("kind", ["ragged", "sparse"])
@pytest.mark.parametrize("as_a_spec", [False, True])
def test_a_raw_feature_keeps_its_kind_with_a_warning(tmp_path, kind, as_a_spec):
    value = tf.ragged.constant([[1.0, 2.0], [], [4.0]])
    value = value if kind == "ragged" else value.to_sparse()
    total = tf.reduce_sum if kind == "ragged" else tf.sparse.reduce_sum
    receiver_fn = raw({"x": tf.type_spec_from_value(value) if as_a_spec else value})
    with pytest.warns(RuntimeWarning, match=r"Serving cannot feed .*\['x'\]"):
        path = exported(tmp_path, receiver_fn, lambda f: tf.reshape(total(f["x"], 1), [-1, 1]))
    parts = [each.numpy() for each in tf.nest.flatten(value, expand_composites=True)]
    with v1.Session(graph=tf.Graph()) as session:
        signature = v1.saved_model.load(session, ["serve"], path).signature_def["predict"]
        fed = v1.saved_model.get_tensor_from_tensor_info(signature.inputs["x"])
        assert type(fed) is type(value)
        feed = dict(zip(tf.nest.flatten(fed, expand_composites=True), parts, strict=True))
        found = session.run(signature.outputs["predictions"].name, feed)
    np.testing.assert_array_equal(found, [[3], [0], [4]])


def test_one_raw_string_gets_a_warning_and_examples_get_none(tmp_path):
    text = raw({"text": tf.TensorSpec([None], tf.string)})
    with pytest.warns(RuntimeWarning, match="'text' is not parsed as Examples"):
        exported(tmp_path, text, lambda f: tf.strings.to_number(f["text"])[:, None])

    def parse(example):
        return tf.io.parse_single_example(example, {"x": tf.io.FixedLenFeature([1], tf.float32)})[
            "x"
        ]

    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        exported(
            tmp_path, text, lambda f: tf.map_fn(parse, f["text"], fn_output_signature=tf.float32)
        )


def test_features_may_be_nested(tmp_path):
    def receiver_fn():
        x = v1.placeholder(tf.float32, [None, 1])
        return eh.export.ServingInputReceiver({"user": {"age": x, "more": [x * 2]}}, {"x": x})

    path = exported(tmp_path, receiver_fn, lambda f: f["user"]["age"] + f["user"]["more"][0])
    served = tf.saved_model.load(path).signatures["predict"](x=tf.constant([[2.0]]))
    assert served["predictions"].numpy().item() == 6


@pytest.mark.parametrize(
    "head", [eh.MultiClassHead(3), eh.MultiClassHead(3, top_k=2), eh.BinaryClassHead()]
)
def test_a_classifier_converts_to_tflite_builtins(tmp_path, head):
    receiver_fn = raw({"x": tf.TensorSpec([None, 1])})
    path = exported(tmp_path, receiver_fn, lambda features: features["x"], head)
    model = tf.lite.TFLiteConverter.from_saved_model(path, ["predict"]).convert()
    assert b"AsString" not in model
    assert b"class_ids" in model
    served = tf.saved_model.load(path).signatures["predict"](x=tf.constant([[1.0]]))
    assert served["classes"].numpy().item() == str(served["class_ids"].numpy().item()).encode()


@pytest.mark.slow
@pytest.mark.no_estimator
def test_a_classifier_converts_to_onnx(tmp_path):
    import onnxruntime

    receiver_fn = raw({"x": tf.TensorSpec([None, 1])})
    path = exported(tmp_path, receiver_fn, lambda features: features["x"], eh.MultiClassHead(3))
    options = ["--saved-model", path, "--signature_def", "predict", "--output", tmp_path / "m.onnx"]
    subprocess.run([sys.executable, "-m", "tf2onnx.convert", *options], check=True)
    x = np.float32([[1.0], [-2.0]])
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["probabilities"], {"x": x})
    expected = tf.saved_model.load(path).signatures["predict"](x=tf.constant(x))["probabilities"]
    np.testing.assert_allclose(found, expected, atol=1e-6)
