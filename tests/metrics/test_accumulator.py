import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score

import estimator_heads as eh
from estimator_heads.metrics.accumulator import Accumulator
from estimator_heads.metrics.layout import StepMean


@pytest.mark.parametrize("compensated", [False, True])
def test_small_batches_still_count_after_a_billion_rows(compensated):
    accumulator = Accumulator(StepMean("mean"), compensated)
    accumulator.add(StepMean.pack(3e8, 1e9))

    @tf.function(jit_compile=compensated)
    def add_batches():
        for _ in tf.range(100_000):
            accumulator.add(StepMean.pack(0.9 * 32, 32.0))

    add_batches()
    expected = (3e8 + 0.9 * 3.2e6) / (1e9 + 3.2e6)
    assert accumulator.results()["mean"].numpy() == pytest.approx(expected, rel=1e-6)


def test_metrics_of_one_head_share_their_histogram():
    def size(head):
        return head.metrics()["auc"].accumulator.layout.size

    assert size(eh.BinaryClassHead(extra_metrics=[eh.metrics.AveragePrecision()])) == size(
        eh.BinaryClassHead()
    )


def test_reading_and_resetting_one_at_a_time_loses_nothing():
    head = eh.RegressionHead()
    metrics = head.metrics()
    for label in (2, 3):
        head.update_metrics(metrics, {}, [[1]], [label])
        read = {}
        for key, metric in metrics.items():
            read[key] = metric.result().numpy()
            metric.reset_state()
            assert metric.result() == 0
        assert read == {"average_loss": (label - 1) ** 2, "prediction/mean": 1, "label/mean": label}


def test_a_result_inside_a_function_sees_the_updates_before_it():
    head = eh.RegressionHead()
    metrics = head.metrics()

    @tf.function
    def twice():
        return [head.update_metrics(metrics, {}, [[0]], [y])["label/mean"].result() for y in (1, 3)]

    assert twice() == [1, 2]


def test_eager_results_are_never_stale():
    """Both batches have the same loss and weight."""
    head = eh.BinaryClassHead()
    metrics = head.metrics()
    mean = metrics["label/mean"]

    @tf.function
    def start_over(labels):
        mean.reset_state()
        head.update_metrics(metrics, {}, [[0.0]], labels)

    for label in (1.0, 0.0, 1.0):
        start_over(tf.constant([label]))
        assert mean.result() == label
    for variable in mean.variables:
        variable.assign(tf.zeros_like(variable))
    assert mean.result() == 0


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_large_batch_of_known_size_is_counted_like_any_other(jit_compile):
    rng, head = np.random.default_rng(0), eh.BinaryClassHead()
    logits = rng.normal(size=(10_000, 1)).astype(np.float32)
    labels, metrics = logits + rng.normal(size=logits.shape) > 0, head.metrics()

    @tf.function(jit_compile=jit_compile)
    def update(logits, labels):
        head.update_metrics(metrics, {}, logits, labels)

    update(logits, labels)
    assert metrics["auc"].result().numpy() == pytest.approx(roc_auc_score(labels, logits), abs=1e-5)
    assert metrics["accuracy"].result().numpy() == pytest.approx(np.mean(labels == (logits > 0)))


def test_updating_one_metric_directly_names_the_right_call():
    with pytest.raises(TypeError, match="update_metrics"):
        eh.RegressionHead().metrics()["average_loss"].update_state([1])
