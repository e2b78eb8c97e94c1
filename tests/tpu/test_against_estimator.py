"""Our shards beside the graphs that TensorFlow 2.15 builds for a TPU. None of them is run."""

import collections

import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.distribute import cross_shard
from estimator_heads.graphs import with_bodies
from estimator_heads.tpu.graph import build_tpu_graph
from tests.graphs import v1
from tests.tpu import programs

pytestmark = pytest.mark.estimator
CORES = 4


def outline(graph):
    """What a graph's shards compute."""
    ops = list(with_bodies(graph.get_operations()))
    sums = list(filter(cross_shard.is_a_sum, ops))
    return {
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
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_it_has_the_outline_of_tensorflows_own(name, mode):
    ours, theirs = (outline(graph_of(MODELS[name], mode, ours=own)) for own in (True, False))
    assert ours == theirs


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
