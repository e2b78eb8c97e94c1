"""Keras's metrics in a `model_fn`. Every metric that Keras exports is compared with eager Keras."""

import inspect

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.graphs import assert_close, v1
from tests.keras_graph import harness
from tests.keras_graph.harness import EVAL, NATIVE, Record, case_a, each_of

pytestmark = pytest.mark.tf_keras
keras_metrics = tf.keras.metrics

ALL = {
    name: kind
    for name, kind in vars(keras_metrics).items()
    if inspect.isclass(kind) and issubclass(kind, keras_metrics.Metric) and name != "Metric"
}
ARGUMENTS = {
    **dict.fromkeys(["PrecisionAtRecall", "RecallAtPrecision"], (0.5,)),
    **dict.fromkeys(["SensitivityAtSpecificity", "SpecificityAtSensitivity"], (0.5,)),
    **dict.fromkeys(["MeanIoU", "OneHotMeanIoU"], (3,)),
    **dict.fromkeys(["IoU", "OneHotIoU"], (3, [0, 2])),
    **dict.fromkeys(["TopKCategoricalAccuracy", "SparseTopKCategoricalAccuracy"], (2,)),
    "MeanMetricWrapper": (lambda y_true, y_pred: (y_true - y_pred) ** 2,),
    "MeanRelativeError": ([[1.0, 2.0, 3.0]] * 4,),
    "TruePositives": ([0.1, 0.8],),
}


def random_batch(rng):
    ids, scores = rng.integers(0, 3, 4), rng.dirichlet(np.ones(3), 4).astype(np.float32)
    return {"ids": ids, "hot": np.eye(3, dtype=np.float32)[ids], "scores": scores}


BATCHES = [random_batch(rng) for rng in [np.random.default_rng(0)] * 4]


def update(name, metric, batch):
    ids, hot, scores = batch["ids"], batch["hot"], batch["scores"]
    if name in ("Mean", "Sum", "MeanTensor"):
        return metric.update_state(scores)
    if name in ("IoU", "MeanIoU", "Accuracy"):
        return metric.update_state(ids, tf.argmax(scores, 1))
    return metric.update_state(ids if name.startswith("Sparse") else hot, scores)


def updated(names, batch, metrics=None):
    """The metrics after two updates, the second of which must add to the first."""
    metrics = metrics or {name: ALL[name](*ARGUMENTS.get(name, ())) for name in names}
    for name, metric in metrics.items():
        update(name, metric, batch)
        update(name, metric, batch | {"scores": batch["scores"][:, ::-1]})
    return metrics


def eager_results(names):
    metrics, results = None, []
    for batch in BATCHES:
        metrics = updated(names, tf.nest.map_structure(tf.constant, batch), metrics)
        results.append({name: np.array(metric.result()) for name, metric in metrics.items()})
    return results


GROUPS = [sorted(ALL)[start::4] for start in range(4)]


@pytest.mark.parametrize("names", GROUPS, ids=lambda names: names[0])
def test_every_metric_is_as_eager_in_training_and_in_evaluation(names, tmp_path):
    def model_fn(features, mode):
        metrics, zero = updated(names, features), tf.constant(0.0)
        if mode == EVAL:
            return eh.EstimatorSpec(mode, loss=zero, eval_metric_ops=metrics)
        hook = Record({name: metric.result() for name, metric in metrics.items()}, seen)
        step = v1.train.get_global_step().assign_add(1)
        return eh.EstimatorSpec(mode, loss=zero, train_op=step, training_hooks=[hook])

    seen, expected = [], eager_results(names)
    estimator = NATIVE(model_fn, tmp_path).train(each_of(BATCHES[:2])).train(each_of(BATCHES[2:]))
    for actual, wanted in zip(seen, expected, strict=True):
        assert_close(actual, wanted, 1e-4)
    evaluated = estimator.evaluate(each_of(BATCHES))
    assert_close({name: evaluated[name] for name in names}, expected[-1], 1e-4)


def labels_2_4_6():
    return tf.data.Dataset.range(2, 8, 2, output_type=tf.float32).map(
        lambda y: ({"x": [[1.0], [1.0]]}, [[y - 1], [y + 1]])
    )


def keras_mean(labels):
    (metric := keras_metrics.Mean()).update_state(labels)
    return metric.result()


def heads_mean(labels):
    head = eh.RegressionHead()
    return head.update_metrics(head.metrics(), {}, labels, labels)["label/mean"].result()


@pytest.mark.parametrize("runner", harness.RUNNERS)
@pytest.mark.parametrize("mean", [keras_mean, lambda y: keras_metrics.Mean()(y), heads_mean])
def test_a_training_hook_reads_a_running_mean(runner, mean, tmp_path):
    def model_fn(features, labels, mode):
        hook = Record(mean(labels), seen)
        return case_a()(features, labels, mode)._replace(training_hooks=[hook])

    seen = []
    runner(model_fn, tmp_path).train(labels_2_4_6)
    assert seen == [2, 3, 4]


def evaluating(make):
    def model_fn(features, labels, mode):
        metric = make(features, labels)
        return case_a()(features, labels, mode)._replace(eval_metric_ops={"m": metric})

    return model_fn


def f1(features, labels):
    (metric := keras_metrics.F1Score(threshold=0.5)).update_state(labels, features["x"])
    return metric


def counts(features, labels):
    (metric := keras_metrics.TruePositives([0.1, 0.8])).update_state(labels, features["x"])
    return metric


def as_a_pair(features, labels):
    metric = keras_metrics.F1Score(threshold=0.5)
    update_op = metric.update_state(labels, features["x"])
    return metric.result(), update_op


def reset_first(features, labels):
    (metric := keras_metrics.Sum()).reset_state()
    metric.update_state(labels)
    return metric


def in_a_branch(features, labels):
    metric = keras_metrics.Sum()
    tf.cond(labels[0, 0] < 5, lambda: tf.group(metric.update_state(labels)), tf.no_op)
    return metric


@pytest.mark.parametrize("runner", harness.RUNNERS)
@pytest.mark.parametrize(
    ("make", "expected"),
    [(f1, [0.5]), (counts, [4, 2]), (as_a_pair, [0.5]), (reset_first, 4), (in_a_branch, 4)],
)
@pytest.mark.sweep
def test_evaluation_gives_the_metrics_value(runner, make, expected, tmp_path):
    scores, labels = [[0.2], [0.4], [0.6], [0.9]], [[0.0], [1.0], [0.0], [1.0]]
    data = graphs.batches({"x": scores}, labels)
    estimator = runner(evaluating(make), tmp_path).train(data, steps=1)
    assert_close(estimator.evaluate(data, steps=2)["m"], expected)


def test_training_does_not_pay_for_evaluation_metrics(tmp_path):
    def failing(features, labels):
        with tf.control_dependencies([tf.debugging.Assert(labels[0, 0] > 99, ["ran"])]):
            return reset_first(features, tf.identity(labels))

    estimator = NATIVE(evaluating(failing), tmp_path).train(harness.ones, steps=1)
    assert not [name for name in estimator.get_variable_names() if "total" in name]
    with pytest.raises(tf.errors.InvalidArgumentError, match="ran"):
        estimator.evaluate(harness.ones, steps=1)
