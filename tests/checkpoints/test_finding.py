"""The runner and the plain loop resume from the newest whole checkpoint, whatever has happened."""

import os
import shutil
import time
import types
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests.runner import programs
from tests.runner.programs import line_input, line_model, line_weight, v1
from tests.training.models import compiled, linear, two_heads

EVERY_5 = eh.RunConfig(save_checkpoints_steps=5)


def part(prefix, kind):
    return next(prefix.parent.glob(f"{prefix.name}.{kind}*"))


def rewrite(kind, change):
    return lambda prefix: (file := part(prefix, kind)).write_bytes(change(file.read_bytes()))


DAMAGE = {
    "data cut short": rewrite("data", lambda data: data[:-2]),
    "data zeroed": rewrite("data", lambda data: bytes(len(data))),
    "data gone": lambda prefix: part(prefix, "data").unlink(),
    "index cut short": rewrite("index", lambda data: data[:-9]),
    "index gone": lambda prefix: part(prefix, "index").unlink(),
}
LOST_LISTS = {
    "deleted": Path.unlink,
    "zeroed": lambda file: file.write_bytes(bytes(99)),
    "empty": lambda file: file.write_bytes(b""),
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:30]),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The runner's checkpoints of steps 0 to 15, and the loop's of epochs 1 to 3."""
    directory = tmp_path_factory.mktemp("runs")
    eh.Estimator(line_model, directory / "runner", EVERY_5).train(line_input(15))
    checkpoints = loop_checkpoints(directory)
    for checkpoints.epoch in (1, 2, 3):
        checkpoints.save()
    return directory


@pytest.fixture
def estimator(runs, tmp_path):
    shutil.copytree(runs, tmp_path, dirs_exist_ok=True)
    return eh.Estimator(line_model, tmp_path / "runner", EVERY_5)


def loop_checkpoints(directory):
    return eh.training.Checkpoints(compiled(linear(), two_heads()), directory / "loop")


def at_step(step):
    return {"global_step": step, "w": pytest.approx(line_weight(step))}


@pytest.mark.parametrize("fault", LOST_LISTS)
def test_a_lost_list_loses_no_checkpoint(estimator, tmp_path, fault):
    for directory in ("runner", "loop"):
        LOST_LISTS[fault](tmp_path / directory / "checkpoint")
    assert programs.variables(estimator.train(line_input(1))) == at_step(16)
    state = tf.train.get_checkpoint_state(estimator.model_dir)
    steps = {int(path.rpartition("-")[2]) for path in state.all_model_checkpoint_paths}
    assert steps == {0, 5, 10, 15, 16}
    assert loop_checkpoints(tmp_path).epoch == 3


@pytest.mark.parametrize("fault", DAMAGE)
def test_the_one_before_a_damaged_checkpoint_is_used(estimator, tmp_path, fault, caplog):
    caplog.set_level("WARNING", "tensorflow")
    assert estimator.latest_checkpoint().endswith("-15")
    DAMAGE[fault](tmp_path / "runner/model.ckpt-15")
    DAMAGE[fault](tmp_path / "loop/ckpt-3")
    assert estimator.evaluate(line_input(1))["global_step"] == 10
    assert "Skipping the damaged checkpoint" in caplog.text
    assert next(estimator.predict(line_input()))["y"] == pytest.approx(line_weight(10))
    assert programs.variables(estimator.train(line_input(2), max_steps=15)) == at_step(12)
    assert loop_checkpoints(tmp_path).epoch == 2


def test_a_storage_error_is_not_damage(estimator, tmp_path):
    # Permissions do not stop root, but a folder in the file's place fails as they would.
    for index in (tmp_path / "runner/model.ckpt-15.index", tmp_path / "loop/ckpt-3.index"):
        index.unlink()
        index.mkdir()
    for call in (lambda: estimator.train(line_input(1)), lambda: loop_checkpoints(tmp_path)):
        with pytest.raises(tf.errors.FailedPreconditionError, match=r"ckpt-(15|3)\.index"):
            call()


@pytest.mark.parametrize("fault", ["data zeroed", "index gone"])
def test_training_never_starts_over_what_it_cannot_read(estimator, tmp_path, fault):
    (tmp_path / "runner/checkpoint").unlink()
    for step in (5, 10, 15):
        DAMAGE[fault](tmp_path / f"runner/model.ckpt-{step}")
    part(tmp_path / "runner/model.ckpt-0", "index").unlink()
    with pytest.raises(ValueError, match="None of the checkpoints"):
        estimator.train(line_input(1))


def test_the_list_may_be_edited_to_go_back(estimator, tmp_path):
    state = tmp_path / "runner/checkpoint"
    state.write_text(state.read_text().replace("-15", "-5", 1))
    assert programs.variables(estimator.train(line_input(1))) == at_step(6)


def test_a_list_that_is_whole_is_believed_and_nothing_else_is_written_over(estimator, tmp_path):
    v1.train.update_checkpoint_state(estimator.model_dir, f"{estimator.model_dir}/model.ckpt-10")
    assert estimator.evaluate(line_input(1))["global_step"] == 10
    estimator.train(lambda: ({"x": tf.zeros([1, 1])}, tf.zeros([1, 1])), max_steps=15)
    assert estimator.get_variable_value("w") == pytest.approx(line_weight(10))
    (aside,) = tmp_path.glob("runner/unlisted-*-model.ckpt-15.index")
    assert tf.train.load_variable(str(aside.with_suffix("")), "w") == pytest.approx(line_weight(15))


def test_the_source_of_a_warm_start_may_lie_in_the_directory(runs, tmp_path):
    for file in runs.glob("runner/model.ckpt-15.*"):
        shutil.copy(file, tmp_path)
    config = eh.RunConfig(tmp_path, save_checkpoints_steps=1, keep_checkpoint_max=1)
    estimator = eh.Estimator(line_model, config=config, warm_start_from=tmp_path / "model.ckpt-15")
    found = programs.variables(estimator.train(line_input(), max_steps=2))
    assert found == at_step(17) | {"global_step": 2}
    assert (tmp_path / "model.ckpt-15.index").exists()


def test_a_programs_own_names_are_rotated_and_never_written_over(tmp_path):
    def padding(spec):
        return v1.train.Scaffold(saver=v1.train.Saver(max_to_keep=1, pad_step_number=True))

    estimator = eh.Estimator(programs.line_with(scaffold=padding), tmp_path).train(line_input(1))
    assert {path.stem for path in tmp_path.glob("model*")} == {"model.ckpt-00000001"}
    (tmp_path / "checkpoint").unlink()
    assert programs.variables(estimator) == at_step(1)

    hook = v1.train.CheckpointSaverHook(f"{tmp_path}/own", 600, checkpoint_basename="own")
    estimator = eh.Estimator(line_model, tmp_path / "own").train(line_input(1), [hook])
    (tmp_path / "own/checkpoint").unlink()
    with pytest.raises(ValueError, match=r"update_checkpoint_state.*own-1"):
        estimator.train(line_input(1), [hook])


def test_tensorflows_manager_sees_the_loops_checkpoints(runs):
    assert len(tf.train.CheckpointManager(tf.train.Checkpoint(), runs / "loop", 3).checkpoints) == 3


def test_a_copy_with_absolute_paths_leaves_its_original_alone(estimator, runs):
    paths = [str(runs / f"runner/model.ckpt-{step}") for step in (10, 15)]
    v1.train.update_checkpoint_state(estimator.model_dir, paths[-1], paths)
    config = EVERY_5.replace(keep_checkpoint_max=2)
    eh.Estimator(line_model, estimator.model_dir, config).train(line_input(1))
    assert len(list(runs.glob("runner/*.index"))) == 4
    assert not os.path.exists(f"{estimator.model_dir}/model.ckpt-10.index")


def test_one_for_each_period_is_kept_for_good(tmp_path, monkeypatch):
    config = eh.RunConfig(tmp_path, None, None, 1, keep_checkpoint_max=1)
    an_hour_ago = types.SimpleNamespace(time=lambda: time.time() - 3600)
    # To the rotation, this run began an hour ago, and a period has passed once.
    monkeypatch.setattr("estimator_heads.checkpoints.rotation.time", an_hour_ago)
    estimator = eh.Estimator(line_model, config=config.replace(keep_checkpoint_every_n_hours=0.9))
    estimator.train(line_input(3))
    assert sorted(path.stem for path in tmp_path.glob("*.index")) == [
        "model.ckpt-0",
        "model.ckpt-3",
    ]


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="counts bytes as Linux does")
def test_a_large_model_is_read_once_a_call(tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    def model_fn(features, labels, mode):
        v1.get_variable("table", [10_000_000], initializer=tf.ones_initializer(), trainable=False)
        return line_model(features, labels, mode)

    eh.Estimator(model_fn, tmp_path / "old").train(line_input(1)).evaluate(line_input(1))
    estimator = eh.Estimator(model_fn, shutil.move(tmp_path / "old", tmp_path / "new"))
    for call in (estimator.evaluate, lambda rows: list(estimator.predict(rows))):
        before = bytes_read()
        call(line_input(1))
        assert 40e6 < bytes_read() - before < 60e6


def test_a_directory_that_could_not_be_read_is_refused_before_training(tmp_path):
    with pytest.raises(ValueError, match=r"model_dir must have no \[.*h=\[64, 32\]"):
        eh.Estimator(line_model, tmp_path / "h=[64, 32]").train(line_input(1))
    with pytest.raises(ValueError, match=r"directory must have no \["):
        loop_checkpoints(tmp_path / "h=[64, 32]")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["ram://{}", "{}/é *?", "file://{}"])
def test_any_other_directory_works(tmp_path, name):
    directory = name.format(tmp_path.name if name.startswith("ram") else tmp_path)
    config = eh.RunConfig(directory, save_checkpoints_steps=1, keep_checkpoint_max=2)
    estimator = eh.Estimator(line_model, config=config).train(line_input(1))
    exporters = [eh.BestExporter("best", programs.line_receiver, exports_to_keep=1)]
    specs = eh.TrainSpec(line_input(), 3), eh.EvalSpec(line_input(), 1, None, None, exporters, 0, 0)
    _, (export,) = eh.train_and_evaluate(estimator, *specs)
    assert programs.variables(estimator) == at_step(3)
    assert sum(name.endswith(".index") for name in tf.io.gfile.listdir(directory)) == 2
    assert len(tf.io.gfile.listdir(f"{directory}/export/best")) == 1
    np.testing.assert_allclose(programs.serve(export, x=[[1.0]])["y"], line_weight(3), 1e-6)
