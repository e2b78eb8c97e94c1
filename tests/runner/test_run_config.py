"""`RunConfig`, and how it reads `TF_CONFIG`."""

import dataclasses
import json

import pytest
import tensorflow as tf

import estimator_heads as eh
from tests.runner import programs

CLUSTER = {
    "chief": ["127.0.0.1:1"],
    "worker": ["127.0.0.1:2", "127.0.0.1:3"],
    "ps": ["127.0.0.1:4"],
}
PROPERTIES = """
    model_dir tf_random_seed save_summary_steps save_checkpoints_steps save_checkpoints_secs
    keep_checkpoint_max keep_checkpoint_every_n_hours log_step_count_steps train_distribute
    device_fn protocol session_creation_timeout_secs checkpoint_save_graph_def cluster_spec
    task_type task_id global_id_in_cluster is_chief num_ps_replicas num_worker_replicas master
    evaluation_master service
"""


def join(monkeypatch, job, index, cluster=CLUSTER):
    task = {"type": job, "index": index}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))


def test_one_checkpoint_interval_replaces_the_other():
    config = eh.RunConfig()
    changed = config.replace(save_checkpoints_steps=5)
    assert (config.save_checkpoints_steps, config.save_checkpoints_secs) == (None, 600)
    assert (changed.save_checkpoints_steps, changed.save_checkpoints_secs) == (5, None)


def test_a_worker_finds_its_place(monkeypatch):
    join(monkeypatch, "worker", 1)
    config = eh.RunConfig()
    monkeypatch.delenv("TF_CONFIG")
    config = config.replace(tf_random_seed=1)
    assert (config.global_id_in_cluster, config.is_chief) == (2, False)
    assert (config.num_worker_replicas, config.num_ps_replicas) == (3, 1)
    assert config.master == "grpc://127.0.0.1:3"


class WithOwnDirectory(eh.RunConfig):
    def __init__(self, root):
        self.root = root
        super().__init__(tf_random_seed=3)
        self._save_summary_steps = 7

    @property
    def model_dir(self):
        return f"{self.root}/run"


@dataclasses.dataclass(frozen=True, eq=False)
class WithAField(eh.RunConfig):
    root: str = ""


def test_a_program_may_add_to_a_config_but_not_change_its_settings(tmp_path):
    (plain := eh.RunConfig(tmp_path / "run")).root = tmp_path
    for config in (plain, WithOwnDirectory(tmp_path), WithAField(tmp_path / "run", root=tmp_path)):
        estimator = eh.Estimator(programs.line_model, config=config).train(programs.line_input(1))
        assert (estimator.config.root, estimator.model_dir) == (tmp_path, f"{tmp_path}/run")
        with pytest.raises(AttributeError, match="tf_random_seed"):
            config.tf_random_seed = 1
    assert WithOwnDirectory(tmp_path).replace(protocol="grpc").save_summary_steps == 7
    assert dataclasses.replace(plain, tf_random_seed=2).model_dir == f"{tmp_path}/run"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"save_checkpoints_steps": 1, "save_checkpoints_secs": 1}, "one of save_checkpoints"),
        ({"save_summary_steps": -1}, "save_summary_steps .* got -1"),
        ({"session_config": {}}, "session_config"),
        ({"tf_random_seed": "1"}, "tf_random_seed"),
        ({"model_dir": ""}, "model_dir"),
        ({"eval_distribute": "mirrored"}, "eval_distribute must be a strategy"),
        ({"experimental_distribute": "mirrored"}, "experimental_distribute must have"),
        ({"train_distribute": "mirrored"}, "must be a MirroredStrategy"),
    ],
)
def test_bad_settings_are_explained(settings, message):
    for make in (eh.RunConfig, eh.RunConfig().replace):
        with pytest.raises(ValueError, match=message):
            make(**settings)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (("worker", 2), "a task that is in its cluster"),
        (("boss", 0), "a task that is in its cluster"),
        (("worker", 0, {"worker": CLUSTER["worker"]}), "exactly one chief"),
        (("worker", "first"), "must be a JSON object"),
    ],
)
def test_bad_clusters_are_explained(monkeypatch, task, message):
    join(monkeypatch, *task)
    with pytest.raises(ValueError, match=message):
        eh.RunConfig()


def test_a_one_machine_strategy_is_refused_in_a_cluster(monkeypatch):
    strategy = tf.distribute.MirroredStrategy(["/cpu:0"])
    join(monkeypatch, "worker", 0, {"worker": CLUSTER["worker"]})
    with pytest.raises(ValueError, match="must be a MultiWorkerMirroredStrategy"):
        eh.RunConfig(train_distribute=strategy)
