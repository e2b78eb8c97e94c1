"""`TF_CONFIG` clusters of real processes."""

import json
import shutil

import pytest
import tensorflow as tf

from tests.clusters import Cluster
from tests.graphs import assert_close
from tests.models import catalog
from tests.runner import programs
from tests.stacks import HAS_ESTIMATOR, KERAS_3

PROGRAM = ("-m", "tests.runner.cluster_task")


def reports(output):
    lines = [line.removeprefix("REPORT") for line in output.splitlines() if "REPORT" in line]
    return {key: value for line in lines for key, value in json.loads(line).items()}


def reach(task, directory, name):
    task.wait_until((directory / f"{name}-{task.process.pid}").exists)


@pytest.mark.slow
def test_parameter_server_cluster_survives_a_killed_worker(tmp_path):
    for name in ("chief", "worker"):
        (tmp_path / f"hold-{name}").touch()
    with Cluster(tmp_path, chief=1, worker=1, ps=1) as cluster:

        def start(job):
            return cluster.start(job, 0, *PROGRAM, "asynchronous", tmp_path)

        _, chief, worker, evaluator = map(start, ["ps", "chief", "worker", "evaluator"])
        reach(chief, tmp_path, "chief")
        reach(worker, tmp_path, "worker")
        worker.kill()
        worker = start("worker")
        reach(worker, tmp_path, "worker")
        for name in ("chief", "worker"):
            (tmp_path / f"hold-{name}").unlink()
        evaluated = reports(evaluator.finish())

        (tmp_path / "again").touch()
        reach(chief, tmp_path, "endless-chief")
        reach(worker, tmp_path, "endless-worker")
        (tmp_path / "enough").touch()
        for task in (chief, worker):
            assert reports(task.finish())["weight_device"] == "/job:ps/task:0"

    assert 40 <= evaluated["results"]["global_step"] <= 42
    # Stale gradients change the path a little, but no update of either trainer is lost.
    weight = programs.serve(evaluated["export"], x=[[1.0]])["y"].item()
    assert programs.line_weight(38) < weight < 2
    assert evaluated["results"]["loss"] == pytest.approx(5 * (2 - weight) ** 2, rel=1e-2)


@pytest.mark.slow
@pytest.mark.no_estimator
def test_a_canned_model_on_two_parameter_servers_equals_one_process(tmp_path):
    alone = catalog.partitioned(tmp_path / "alone").train(catalog.input_fn, steps=1)
    shutil.copytree(alone.model_dir, tmp_path / "model")
    with Cluster(tmp_path, chief=1, ps=2) as cluster:
        for index in range(2):
            cluster.start("ps", index, *PROGRAM, "canned", tmp_path)
        cluster.start("chief", 0, *PROGRAM, "canned", tmp_path).finish()
    assert "/job:ps/task:1" in (tmp_path / "model" / "graph.pbtxt").read_text()
    expected = programs.variables(alone.train(catalog.input_fn, steps=2))
    assert_close(programs.variables(catalog.partitioned(tmp_path / "model")), expected)


@pytest.mark.slow
def test_synchronous_workers_resume_after_a_kill(tmp_path):
    # A strategy made in graph mode leaves the server to the runner. Each stack tries one way.
    scenario = "synchronous_graph" if HAS_ESTIMATOR else "synchronous"
    model_dir, hold = str(tmp_path / "model"), tmp_path / "hold-worker1"
    hold.touch()
    with Cluster(tmp_path, worker=2) as cluster:

        def start():
            return [cluster.start("worker", i, *PROGRAM, scenario, tmp_path) for i in range(2)]

        workers = start()
        reach(workers[0], tmp_path, "worker0")
        reach(workers[1], tmp_path, "worker1")
        for worker in reversed(workers):
            worker.kill()
        assert tf.train.load_variable(model_dir, "global_step") == 4
        hold.unlink()
        for worker in start():
            worker.finish()

    # Four steps were saved, worker 1 then had seven batches, and the hook allowed one more.
    assert tf.train.load_variable(model_dir, "global_step") == 12
    weight = tf.train.load_variable(model_dir, "line/kernel")
    assert weight == pytest.approx(programs.descend([[1, 2, 2]] * 12), abs=1e-5)
    mean = tf.train.load_variable(model_dir, "batch_normalization/moving_mean")
    batch_mean = 1.0 if KERAS_3 else 1.5  # The chief's alone, or the mean of both workers'.
    assert mean == pytest.approx(batch_mean * (1 - 0.5**12), abs=1e-5)
