import itertools

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.graphs import assert_close, v1

PREDICT = eh.ModeKeys.PREDICT


@pytest.mark.parametrize("maker", ["ours", pytest.param("theirs", marks=pytest.mark.estimator)])
@pytest.mark.parametrize("rows", [0, 2, 7])
def test_every_kind_of_output_is_joined_in_order(maker, rows):
    module = eh if maker == "ours" else tf.estimator
    export = module.export

    def model_fn(features):
        words = tf.as_string(tf.cast(features, tf.int32))
        outputs = {
            "serving_default": export.PredictOutput({"x": features}),
            "value": export.RegressionOutput(features),
            "scores": export.ClassificationOutput(scores=features),
            "classes": export.ClassificationOutput(classes=words),
            "both": export.ClassificationOutput(features, words),
        }
        return module.EstimatorSpec(PREDICT, features, export_outputs=outputs)

    x = np.arange(rows, dtype=np.float32)[:, None]
    with graphs.new_graph():
        fed = v1.placeholder(tf.float32, [None, 1])
        replicate = eh.replicate_model_fn(
            model_fn, devices=graphs.cpus(3), aggregation_device="/cpu:3"
        )
        spec = replicate(fed, None, PREDICT)
        out = spec.export_outputs
        numbers = [spec.predictions, out["serving_default"].outputs["x"], out["value"].value]
        numbers += [out["scores"].scores, out["both"].scores]
        words = [out["classes"].classes, out["both"].classes]
        assert (out["scores"].classes, out["classes"].scores) == (None, None)
        assert {tensor.device for tensor in numbers + words} == {"/device:CPU:3"}
        with graphs.session() as session:
            numbers, words = session.run((numbers, words), {fed: x})
    assert_close(numbers, [x] * 5)
    assert_close(np.array(words).astype(np.float32), [x] * 2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (lambda x, i: {"predictions": {f"key{i}": x}}, r"keys of predictions.*key1.*key0"),
        (lambda x, i: {"predictions": tf.cast(x, [tf.int32, tf.int64][i])}, "dtype of predictions"),
        (lambda x, i: {"predictions": {"mean": tf.reduce_mean(x)}}, "'mean'. needs a batch axis"),
        (
            lambda x, i: {
                "predictions": x,
                "export_outputs": {
                    "out": [eh.export.PredictOutput, eh.export.RegressionOutput][i](x)
                },
            },
            r"type of export_outputs.*RegressionOutput.*PredictOutput",
        ),
    ],
)
def test_outputs_that_cannot_be_joined_are_named(fields, message):
    calls = itertools.count()

    def model_fn(features):
        return eh.EstimatorSpec(PREDICT, **fields(features, next(calls)))

    with graphs.new_graph(), pytest.raises(ValueError, match=message):
        eh.replicate_model_fn(model_fn, devices=graphs.cpus(2))(tf.ones([4]), None, PREDICT)
