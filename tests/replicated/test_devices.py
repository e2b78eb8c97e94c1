"""Graphs for eight GPUs are built and inspected, not run."""

import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads import keras_graph
from estimator_heads.replicated import devices
from tests import graphs
from tests.gpu import kernel_of, needs_gpu_kernels
from tests.graphs import v1
from tests.heads.catalog import CASES, MULTI_CLASS

GPUS = [f"/device:GPU:{index}" for index in range(8)]
MODES = [eh.ModeKeys.TRAIN, eh.ModeKeys.EVAL, eh.ModeKeys.PREDICT]


def build(case, mode, names, wrap=True, **options):
    sample, head = case.sample(4), case.make(words=bool(case.classes))

    def model_fn(features, labels, mode):
        logits = tf.keras.layers.Dense(head.logits_dimension)(features["x"])
        return head.create_estimator_spec(features, mode, logits, labels, v1.train.AdamOptimizer())

    labels = case.as_words(sample.labels) if case.classes else sample.labels
    with graphs.new_graph() as graph:
        inputs, _ = graphs.placeholders(({**sample.features, "x": sample.logits}, labels))
        built = eh.replicate_model_fn(model_fn, devices=names, **options) if wrap else model_fn
        with keras_graph.building_our_part():  # With or without towers, as in an Estimator.
            return built(*inputs, mode), graph.get_operations()


@needs_gpu_kernels
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
@pytest.mark.slow
def test_every_op_on_a_gpu_has_a_kernel_and_no_strings(case):
    for mode in MODES:
        _, ops = build(case, mode, GPUS[:2], aggregation_device=GPUS[0])
        pinned = [op for op in ops if "GPU" in op.device]
        assert {op.device for op in pinned if op.type == "MatMul"} == set(GPUS[:2])
        assert [op.name for op in pinned if kernel_of(op) is None] == []
        assert not any(t.dtype == tf.string for op in pinned for t in (*op.inputs, *op.outputs))


@needs_gpu_kernels
@pytest.mark.parametrize("mode", MODES)
def test_towers_compute_on_their_devices_and_merge_on_one(mode):
    spec, ops = build(MULTI_CLASS, mode, GPUS)
    products = 3 if mode == eh.ModeKeys.TRAIN else 1  # The backward pass has two.
    assert sorted(op.device for op in ops if op.type == "MatMul") == sorted(GPUS * products)
    variables = [op for op in ops if op.type == "VarHandleOp" and op.name != "global_step"]
    merges = [op for op in ops if op.name.startswith("merge")]
    assert {op.device for op in variables + merges} == {devices.HOST}
    assert spec.predictions["probabilities"].op in merges


def test_defaults():
    assert devices.tower_devices(None) == [devices.HOST]
    assert devices.aggregation_device(None, GPUS[3:4]) == GPUS[3]
    assert devices.aggregation_device(None, GPUS) == devices.HOST


@pytest.mark.parametrize("names", [[], "/gpu:0", ["gpu0"], [3]])
def test_bad_devices_are_refused(names):
    with pytest.raises(ValueError, match="replicate_model_fn: devices must"):
        eh.replicate_model_fn(print, devices=names)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_one_device_adds_no_op_and_more_add_linearly(mode):
    def types(towers, wrap=True):
        return [op.type for op in build(MULTI_CLASS, mode, GPUS[:towers], wrap)[1]]

    assert types(1) == types(1, wrap=False)
    two, four, eight = (len(types(towers)) for towers in (2, 4, 8))
    assert eight - four <= 2 * (four - two)


def test_an_estimator_warns_of_a_gpu_that_is_not_there(tmp_path):
    def model_fn(features, labels, mode):
        logits = features * v1.get_variable("w", [])
        optimizer = v1.train.GradientDescentOptimizer(0.1)
        return eh.RegressionHead().create_estimator_spec({}, mode, logits, labels, optimizer)

    replicated = eh.replicate_model_fn(model_fn, devices=["/cpu:0", "/gpu:99"])
    with pytest.warns(RuntimeWarning, match=r"the shards for \['/device:GPU:99'\] can run"):
        eh.Estimator(replicated, tmp_path).train(
            lambda: tf.data.Dataset.from_tensors(([[1.0], [2.0]], [1.0, 2.0]))
        )
