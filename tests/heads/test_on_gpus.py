"""A steady step of every head stays on its GPU. The graphs are built and inspected, not run."""

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import gpu, graphs
from tests.graphs import v1
from tests.heads.catalog import BINARY, CASES, MULTI_CLASS, WITH_WORDS, every_metric

pytestmark = [gpu.needs_gpu_kernels, pytest.mark.slow]
GPUS = ["/device:GPU:0", "/device:GPU:1"]


def step(head, metrics, features, logits, labels):
    """What an evaluation and a training step compute, and the numbers that a prediction does."""
    with eh.heads.core.sharing.caching():
        loss = head.loss(labels=labels, logits=logits, features=features)
        head.update_metrics(metrics, features, logits, labels)
    numbers = [each for each in head.predictions(logits).values() if each.dtype != tf.string]
    return loss, tf.gradients(loss, logits)[0], numbers


def fed(sample, rows):
    """A batch from the host's input pipeline."""
    with tf.device("/cpu:0"):
        return graphs.placeholders(tuple(sample), lambda shape: [rows, *shape[1:]])[0]


def updates(metrics):
    return [update for metric in metrics.values() for update in metric.updates]


def on_one_gpu(head, sample, rows):
    with tf.device(GPUS[0]):
        metrics = head.metrics()
        return step(head, metrics, *fed(sample, rows)), updates(metrics)


def on_two_replicas(head, sample, rows):
    strategy = tf.distribute.MirroredStrategy(GPUS, tf.distribute.ReductionToOneDevice())
    with strategy.scope():
        metrics = head.metrics()
        results = strategy.run(lambda: step(head, metrics, *fed(sample, rows)))
    return strategy.experimental_local_results(results), updates(metrics)


def transfers(run, head, sample, rows=None, joins_rows=False):
    with graphs.new_graph():
        fetches = tf.nest.flatten(run(head, sample, rows))
        running = eh.graphs.ancestors([getattr(each, "op", each) for each in fetches])
        assert gpu.without_a_kernel(running) == []
        waits = [op.name for op in running if op.type == "Where" and "CPU" not in op.device]
        assert bool(waits) == joins_rows, waits
        return gpu.sent_to_the_host(fetches)


def assert_are_verdicts(sent, count):
    assert [(each.dtype, each.shape) for each in sent] == [(tf.bool, [])] * count, sent


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
@pytest.mark.parametrize(
    ("run", "rows", "copies"),
    [(on_one_gpu, None, 1), (on_one_gpu, 65_536, 1), (on_two_replicas, None, 2)],
)
def test_the_host_gets_one_scalar_from_each_output(case, run, rows, copies):
    options = {} if case.id == "multi_head" else {"extra_metrics": every_metric(case)}
    # Replicas that pool their candidates must also learn how many each of the others has.
    joins_rows = case.id == "retrieval" and copies > 1
    sent = transfers(run, case.make(**options), case.sample(4), rows, joins_rows)
    sent = [each for each in sent if not (joins_rows and each.dtype == tf.int32)]
    assert_are_verdicts(sent, copies * (2 if case.id == "multi_head" else 1))


@pytest.mark.parametrize("case", WITH_WORDS, ids=lambda case: case.id)
def test_words_add_only_the_place_of_one_that_is_unknown(case):
    sample = case.sample(4)
    sent = transfers(
        on_one_gpu, case.make(words=True), sample._replace(labels=case.as_words(sample.labels))
    )
    others = [each for each in sent if each.op.type != "If"]
    assert_are_verdicts(others, 2 if case.id == "multi_head" else 1)


def test_soft_labels_and_the_best_of_many_classes():
    head = eh.MultiClassHead(
        4000, "w", top_k=2, label_smoothing=0.1, extra_metrics=[eh.metrics.TopKAccuracy(2)]
    )
    rows = np.zeros((1, 4000), np.float32)
    assert_are_verdicts(
        transfers(on_one_gpu, head, (MULTI_CLASS.sample(1).features, rows, rows)), 1
    )


def test_a_gpu_is_assumed_where_there_is_one_and_no_device_is_named(monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: GPUS)

    def anywhere(head, sample, rows):
        metrics = head.metrics()
        return step(head, metrics, *fed(sample, rows)), updates(metrics)

    assert_are_verdicts(transfers(anywhere, BINARY.make(), BINARY.sample(4), 65_536), 1)


def test_the_inspection_finds_what_leaves_a_gpu():
    with graphs.new_graph(), tf.device(GPUS[0]):
        cells = tf.cast(v1.placeholder(tf.float32, [None]), tf.int32)
        counts = tf.raw_ops.DenseBincount(input=cells + 1, size=9, weights=tf.ones([0], tf.float64))
        assert gpu.without_a_kernel([counts.op]) == ["DenseBincount (DenseBincount)"]
        assert [each.name for each in gpu.sent_to_the_host(counts)] == [cells.name]
