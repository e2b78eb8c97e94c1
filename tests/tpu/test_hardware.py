"""The graphs for a TPU, beside those that TensorFlow builds for one. None of them is run."""

import collections
import types

import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.compat import graph_internals
from estimator_heads.tpu.graph import build_tpu_graph
from estimator_heads.tpu.hardware import Tpu
from estimator_heads.tpu.lint import faults
from tests.graphs import v1
from tests.tpu import programs

CORES = 4


def all_ops(graph):
    for op in graph.get_operations():
        yield op
        for body in graph_internals.called_graphs(op):
            yield from all_ops(body)


def outline(graph):
    """How a graph uses the TPU."""
    ops = list(all_ops(graph))
    (metadata,) = (op for op in ops if op.type == "TPUReplicateMetadata")
    sums = [op for op in ops if op.type == "CrossReplicaSum"]
    return {
        "replicas": metadata.get_attr("num_replicas"),
        "sums": collections.Counter(tuple(op.outputs[0].shape) for op in sums),
        "groups": {str(tf.get_static_value(op.inputs[1])) for op in sums},
        "batch": {tuple(op.inputs[0].shape) for op in ops if op.type == "MatMul"},
        "variables": sorted(v.op.name for v in graph.get_collection("variables")),
    }


def graph_of(model_fn, mode="train", **options):
    return build_tpu_graph(model_fn, programs.input_fn, mode, cores=CORES, **options)


MODELS = {
    "head": programs.with_a_head(lambda: v1.train.MomentumOptimizer(0.1, 0.5)),
    "clipped": programs.hand_written(clip=1.0),
    "assigning": programs.hand_written(optimizer=programs.AssigningOptimizer),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_step_is_fed_and_replicated_inside_a_loop_on_the_host(name):
    graph = graph_of(MODELS[name], ours=True)
    assert list(faults(graph, training=True)) == []
    kinds = collections.Counter(op.type for op in all_ops(graph))
    assert (kinds["ConfigureDistributedTPU"], kinds["ShutdownDistributedTPU"]) == (1, 1)
    assert not any("feed" in kind for kind in kinds)
    (fed, *_) = (op for op in all_ops(graph) if op.type == "TPUReplicatedInput")
    assert fed.graph is not graph
    assert [each.shape for each in fed.inputs] == [[2, 2]] * CORES
    assert all(each.device.endswith("CPU:0") for each in fed.inputs)
    on_the_tpu = {op.type for op in all_ops(graph) if "_tpu_replicate" in op.node_def.attr}
    assert "CrossReplicaSum" in on_the_tpu
    assert on_the_tpu.isdisjoint(["IteratorGetNext", "VarHandleOp", "Placeholder"])


@pytest.mark.estimator
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_it_has_the_outline_of_tensorflows_own(name, mode):
    ours, theirs = (outline(graph_of(MODELS[name], mode, ours=own)) for own in (True, False))
    if (name, mode) != ("head", "eval") and mode == "eval":
        theirs["sums"], theirs["groups"] = {}, set()  # Theirs holds the unused train op too.
    assert ours == theirs


def test_it_is_replicated_as_under_a_tpu_strategy():
    cores = [
        types.SimpleNamespace(name=f"/job:localhost/replica:0/task:0/device:TPU:{i}")
        for i in range(CORES)
    ]
    system = tf.tpu.experimental.TPUSystemMetadata(CORES, 1, CORES, None, cores)
    topology = types.SimpleNamespace(get_tpu_system_metadata=lambda: system)
    with tf.Graph().as_default() as theirs:
        strategy = tf.distribute.TPUStrategy(topology)
        with strategy.scope():
            w = v1.get_variable("w", [2, 1])

        def step(x, y):
            (gradient,) = tf.gradients(tf.reduce_mean((x @ w - y) ** 2), w)
            return tf.distribute.get_replica_context().all_reduce("sum", gradient)

        batch = strategy.experimental_distribute_values_from_function(
            lambda _: (tf.constant(programs.X[:2]), tf.constant(programs.Y[:2]))
        )
        strategy.run(step, batch)
    ours = graph_of(MODELS["clipped"], ours=True)

    def fed(graph):
        ops = [op for op in all_ops(graph) if op.type == "TPUReplicatedInput"]
        return [[each.shape for each in op.inputs] for op in ops if op.outputs[0].dtype.is_floating]

    assert fed(ours) == fed(theirs) == [[[2, 2]] * CORES, [[2, 1]] * CORES]
    assert outline(ours) | {"variables": None} == outline(theirs) | {"variables": None}


@pytest.mark.estimator
@pytest.mark.parametrize("mode", ["train", "eval", "infer"])
@pytest.mark.parametrize("pipeline", [2, 3, 4])
def test_functions_get_tensorflows_batch_sizes(tmp_path, mode, pipeline):
    def sizes(library, **options):
        seen = []

        def input_fn(params):
            seen.append(params["batch_size"])
            return programs.input_fn(params)

        def model_fn(features, params):
            raise SystemExit([*seen, params["batch_size"], features["x"].shape[0]])

        config = library.RunConfig(library.TPUConfig(per_host_input_for_training=pipeline))
        every = {f"{name}_batch_size": 8 for name in ("train", "eval", "predict")}
        job = library.TPUEstimator(
            lambda features, labels, params: model_fn(features, params),
            str(tmp_path),
            config,
            **every,
            **options,
        )
        run = {"train": job.train, "eval": job.evaluate}.get(mode)
        with pytest.raises(SystemExit) as stopped, eh.compat.imaginary_tpu(CORES):
            run(input_fn, steps=1) if run else next(job.predict(input_fn))
        return stopped.value.code

    assert sizes(eh.tpu, devices=["/cpu:0"] * CORES) == sizes(v1.estimator.tpu)


def test_the_cores_are_those_that_the_master_lists(monkeypatch):
    Listed = collections.namedtuple("Listed", "name device_type")
    cores = [Listed(f"/job:pod/replica:0/task:0/device:TPU:{i}", "TPU") for i in range(8)]
    monkeypatch.setattr(v1.Session, "list_devices", lambda _: cores)
    tpu = Tpu.named_by(eh.tpu.RunConfig())
    assert (tpu.count, tpu.host) == (8, "/job:pod/replica:0/task:0/device:CPU:0")
    with pytest.raises(ValueError, match=r"needs 32 TPU cores .* got 8"):
        Tpu.named_by(eh.tpu.RunConfig(eh.tpu.TPUConfig(num_shards=32)))
