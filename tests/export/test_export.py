import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.export import serving_rules
from tests.graphs import v1

export = eh.export


@pytest.fixture(autouse=True)
def graph(request):
    if "tmp_path" in request.fixturenames:
        yield
        return
    with graphs.new_graph():
        yield


def strings():
    return v1.placeholder(tf.string, [None])


def floats(*shape):
    return v1.placeholder(tf.float32, [None, *shape])


def outputs():
    return {
        "classify": export.ClassificationOutput(floats(2)),
        "regress": export.RegressionOutput(floats()),
        "predict": export.PredictOutput(floats()),
    }


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: export.RegressionOutput(tf.constant([1])), "value must be floats"),
        (lambda: export.ClassificationOutput(), "got neither"),
        (lambda: export.ClassificationOutput(strings()), "scores must be floats"),
        (lambda: export.ClassificationOutput(classes=floats()), "classes must be strings"),
        (lambda: export.PredictOutput({1: floats()}), "key must be a string"),
        (lambda: export.PredictOutput({"x": [1]}), "'x' must be a dense tensor"),
        (lambda: export.ServingInputReceiver(None, strings()), "features.* must be a tensor"),
        (lambda: export.ServingInputReceiver(floats(), {1: strings()}), "keys of receiver_tensors"),
        (lambda: export.ServingInputReceiver(floats(), floats(), [1]), "must be a dict"),
        (lambda: export.TensorServingInputReceiver({"x": floats()}, strings()), "one tensor"),
        (lambda: eh.EstimatorSpec("infer", floats(), export_outputs=outputs()), "serving_default"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_single_output_is_also_the_default():
    output = export.RegressionOutput(floats())
    spec = eh.EstimatorSpec("infer", floats(), export_outputs={"only": output})
    assert spec.export_outputs == {"only": output, "serving_default": output}


def test_signatures_of_one_tensor_and_its_alternatives(caplog):
    alternatives = {"other": {"x": v1.sparse_placeholder(tf.float32), "y": strings()}}
    signatures = export.build_all_signature_defs(strings(), outputs(), alternatives)
    assert {
        name: (sorted(s.inputs), list(s.outputs), s.method_name) for name, s in signatures.items()
    } == {
        "classify": (["inputs"], ["scores"], "tensorflow/serving/classify"),
        "regress": (["inputs"], ["outputs"], "tensorflow/serving/regress"),
        "predict": (["input"], ["output"], "tensorflow/serving/predict"),
        "other:predict": (["x", "y"], ["output"], "tensorflow/serving/predict"),
    }
    assert signatures["other:predict"].inputs["x"].HasField("coo_sparse")
    assert "'other:classify' is left out" in caplog.text
    assert "'other:regress' is left out" in caplog.text


@pytest.mark.estimator
def test_signatures_equal_those_of_tf_estimator():
    scores, names, inputs = floats(2), v1.placeholder(tf.string, [None, 2]), {"examples": strings()}
    for name, arguments in [
        ("ClassificationOutput", (scores, names)),
        ("RegressionOutput", (floats(1),)),
        ("PredictOutput", ({("a", "b"): scores},)),
    ]:
        ours, theirs = (getattr(m, name)(*arguments) for m in (export, tf.estimator.export))
        assert isinstance(ours, type(theirs))
        assert ours.as_signature_def(inputs) == theirs.as_signature_def(inputs)


ALL = {"serving_default", "classification", "regression", "predict"}


@pytest.mark.parametrize(
    ("head", "receiver", "names", "default"),
    [
        (eh.BinaryClassHead(), "examples", ALL, "classify"),
        (eh.BinaryClassHead(), "raw", {"serving_default", "predict"}, "predict"),
        (eh.MultiClassHead(3), "examples", ALL - {"regression"}, "classify"),
        (eh.RegressionHead(), "examples", ALL - {"classification"}, "regress"),
        (eh.RegressionHead(), "raw", {"serving_default", "predict"}, "predict"),
        (eh.RegressionHead(2), "examples", ALL - {"classification"}, "predict"),
    ],
)
def test_every_export_has_a_default_that_serving_accepts(head, receiver, names, default, tmp_path):
    def model_fn(features, labels, mode):
        logits = tf.keras.layers.Dense(head.logits_dimension)(features["x"])
        return head.create_estimator_spec(features, mode, logits, labels, tf.keras.optimizers.SGD)

    x, labels = np.ones((5, 2), np.float32), np.zeros((5, head.task.label_width), int)
    model = graphs.estimator(model_fn, tmp_path).train(graphs.batches({"x": x}, labels), steps=1)
    if receiver == "raw":
        receive = export.build_raw_serving_input_receiver_fn({"x": tf.TensorSpec([1, 2])})
        feeds = {"x": x}
    else:
        spec = {"x": tf.io.FixedLenFeature([2], tf.float32)}
        receive = export.build_parsing_serving_input_receiver_fn(spec)
        feeds = {"examples": serving_rules.examples(x=x)}
    with serving_rules.served(model.export_saved_model(str(tmp_path), receive)) as served:
        assert (set(served.check(feeds)), served.method()) == (names, default)
