"""One job in two processes of two devices each, over loopback, beside NumPy's four shards."""

import json
import signal

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests.clusters import Cluster
from tests.graphs import assert_close
from tests.stacks import ROOT
from tests.tpu.programs import X, Y, descend

pytestmark = [pytest.mark.jax, pytest.mark.slow]
PIPELINES = eh.tpu.InputPipelineConfig


@pytest.fixture
def start(tmp_path):
    """Starts both processes. Only the second gets the arguments that say when to interrupt it."""
    with Cluster(tmp_path, worker=1) as cluster:

        def start_both(pipeline, max_steps, *interruption):
            launch = ["-m", "estimator_heads", "run", "--engine=jax", "--devices=cpu:0,cpu:1"]
            launch += [f"--coordinator={cluster.addresses['worker'][0]}", "--num-processes=2"]
            program = [ROOT / "tests/tpu/pod_task.py", tmp_path / "model", pipeline, max_steps]
            return [
                cluster.start(
                    "worker",
                    0,
                    *launch,
                    f"--process-id={i}",
                    *program,
                    *interruption * i,
                    TF_CONFIG="{}",
                )
                for i in range(2)
            ]

        yield start_both


def results(task):
    return json.loads(task.finish().partition("RESULTS")[2].splitlines()[0])


def saved(tmp_path, name):
    return tf.train.load_variable(str(tmp_path / "model"), name)


@pytest.mark.parametrize(
    "pipeline", [PIPELINES.PER_HOST_V1, PIPELINES.PER_HOST_V2, PIPELINES.PER_SHARD_V1]
)
def test_two_processes_train_as_one_and_only_the_first_writes(start, tmp_path, pipeline):
    first, second = map(results, start(pipeline, 7))
    w = descend(range(7), shards=4, clip=0.5)
    assert_close(saved(tmp_path, "w"), w)
    for each in (first, second):
        assert_close(each["loss"], np.mean((X[:16] @ w - Y[:16]) ** 2))
        assert_close(each["prediction"], X[0] @ w)
    assert_close(first["hosted"][: X.size], X.ravel())
    assert second["hosted"] == []
    folders = {str(path.relative_to(tmp_path / "model")) for path in tmp_path.glob("model/*/**/")}
    assert {"eval", "eval_by_0", "export/by_0", "export/final"} <= folders
    assert not any("by_1" in folder for folder in folders)
    assert len(list(tmp_path.glob("model/events.*"))) == 1


def test_every_shard_gets_the_first_processs_broadcast(start, tmp_path):
    for task in start(PIPELINES.BROADCAST, 4):
        task.finish()
    rows = lambda step, shards: [np.arange(8) + 8 * step] * shards  # noqa: E731
    assert_close(saved(tmp_path, "w"), descend(range(4), shards=4, clip=0.5, rows=rows))


def test_the_job_ends_with_the_shortest_input(start, tmp_path):
    for task in start(PIPELINES.PER_HOST_V2, "uneven"):
        task.finish()
    assert_close(saved(tmp_path, "w"), descend(range(4), shards=4, clip=0.5))


@pytest.mark.parametrize(("number", "kept"), [(signal.SIGKILL, 6), (signal.SIGTERM, 15)])
def test_a_job_resumes_after_the_second_process_is_ended(start, tmp_path, number, kept):
    step = {signal.SIGKILL: 9, signal.SIGTERM: 12}[number]
    first, second = start(PIPELINES.PER_HOST_V1, 20, int(number), step)
    assert second.process.wait() == -number
    assert first.process.wait() != 0
    assert saved(tmp_path, "global_step") == kept
    for task in start(PIPELINES.PER_HOST_V1, 20):
        task.finish()
    assert_close(saved(tmp_path, "w"), descend(range(20), shards=4, clip=0.5))
