import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.graphs import v1


@pytest.fixture(autouse=True)
def graph():
    with graphs.new_graph():
        yield


def one():
    return tf.constant(1.0)


def elsewhere():
    with tf.Graph().as_default():
        return one()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: eh.EstimatorSpec("train", loss=one()), ValueError, "needs train_op"),
        (lambda: eh.EstimatorSpec("eval"), ValueError, "needs loss"),
        (lambda: eh.EstimatorSpec("infer"), ValueError, "needs predictions"),
        (lambda: eh.EstimatorSpec("infer", {"x": 1}), TypeError, "'x'. must be a tensor"),
        (lambda: eh.EstimatorSpec("eval", loss=1.0), TypeError, "loss must be a tensor"),
        (lambda: eh.EstimatorSpec("eval", loss=tf.ones([2])), ValueError, "one number"),
        (lambda: eh.EstimatorSpec("eval", loss=elsewhere()), ValueError, "another graph"),
        (lambda: eh.EstimatorSpec("eval", None, one(), None, {"m": one()}), TypeError, "pair"),
        (
            lambda: eh.EstimatorSpec("eval", None, one(), None, eh.RegressionHead().metrics()),
            ValueError,
            "never updated",
        ),
        (
            lambda: eh.EstimatorSpec("infer", one(), prediction_hooks=[1]),
            TypeError,
            "SessionRunHook",
        ),
        (lambda: eh.EstimatorSpec("infer", one(), scaffold=1), TypeError, "Scaffold"),
        (lambda: eh.EstimatorSpec("infer", one())._replace(mode="eval"), ValueError, "mode stays"),
        (lambda: eh.TPUEstimatorSpec("eval", eval_metrics={}), ValueError, r"\(fn, tensors\)"),
        (
            lambda: eh.TPUEstimatorSpec("eval", host_call=(lambda a: a, [])),
            ValueError,
            "cannot take",
        ),
    ],
)
def test_mistakes_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.tf_keras
def test_keras_metrics_become_pairs_that_accumulate_outside_the_checkpoint():
    fed, metric = v1.placeholder(tf.float32, [1]), tf.keras.metrics.Mean()
    metric.update_state(fed)
    pairs = eh.EstimatorSpec("eval", loss=one(), eval_metric_ops={"m": metric}).eval_metric_ops
    with graphs.session() as session:
        assert graphs.evaluate(session, pairs, [{fed: [1]}, {fed: [3]}]) == {"m": 2}
        assert list(graphs.variables(session)) == ["global_step"]


def test_tpu_specs_keep_their_own_metrics():
    def spec(key):
        return eh.TPUEstimatorSpec(
            "eval", loss=one(), eval_metrics=(lambda x: {key: v1.metrics.mean(x)}, [[1.0]])
        )

    first, _ = spec("first"), spec("second")
    assert list(first.as_estimator_spec().eval_metric_ops) == ["first"]
