"""`RunConfig`: how to run a model, and which part of a cluster this process is."""

import copy
import dataclasses
import json
import os
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from estimator_heads.runner import strategies
from estimator_heads.runner.arguments import check_number, refuse

_UNSET: Any = object()
_Config = TypeVar("_Config", bound="RunConfig")
_CHIEFS = ("chief", "master")
_TRAINERS = (*_CHIEFS, "worker")
_COUNTS = (
    "save_summary_steps",
    "save_checkpoints_steps",
    "save_checkpoints_secs",
    "keep_checkpoint_max",
    "keep_checkpoint_every_n_hours",
    "log_step_count_steps",
    "experimental_max_worker_delay_secs",
    "session_creation_timeout_secs",
)


@dataclasses.dataclass(frozen=True, eq=False)
class RunConfig:
    """The settings of an `Estimator`. The cluster, if any, is read from `TF_CONFIG`.

    Checkpoints are saved every 600 seconds unless one of `save_checkpoints_steps` and
    `save_checkpoints_secs` is given; with `None` for that, never.

    Example:
        `RunConfig(save_checkpoints_steps=1000, train_distribute=tf.distribute.MirroredStrategy())`
    """

    model_dir: Any = None
    tf_random_seed: int | None = None
    save_summary_steps: int | None = 100
    save_checkpoints_steps: int | None = _UNSET
    save_checkpoints_secs: float | None = _UNSET
    session_config: tf.compat.v1.ConfigProto | None = None
    keep_checkpoint_max: int | None = 5
    keep_checkpoint_every_n_hours: float | None = 10000
    log_step_count_steps: int | None = 100
    train_distribute: tf.distribute.Strategy | None = None
    device_fn: Callable[[tf.Operation], str] | None = None
    protocol: str | None = None
    eval_distribute: None = None
    experimental_distribute: None = None
    experimental_max_worker_delay_secs: float | None = None
    session_creation_timeout_secs: float = 7200
    checkpoint_save_graph_def: bool = True

    def __post_init__(self) -> None:
        self._tf_config: dict[str, Any]
        vars(self)["_tf_config"] = json.loads(os.environ.get("TF_CONFIG") or "{}")
        intervals = ("save_checkpoints_steps", "save_checkpoints_secs")
        given = {name: vars(self)[name] for name in intervals if vars(self)[name] is not _UNSET}
        vars(self).update(dict.fromkeys(intervals) | (given or {"save_checkpoints_secs": 600}))
        vars(self)["model_dir"] = one_model_dir(self.model_dir, self._tf_config.get("model_dir"))
        self._check()

    def replace(self: _Config, **changes: Any) -> _Config:
        """A copy with some settings changed. One checkpoint interval replaces the other."""
        names = [field.name for field in dataclasses.fields(self)]
        if unknown := sorted(changes.keys() - names):
            raise ValueError(f"RunConfig.replace takes any of {names}, got {unknown}.")
        if changes.get("save_checkpoints_steps") or changes.get("save_checkpoints_secs"):
            changes = {"save_checkpoints_steps": None, "save_checkpoints_secs": None} | changes
        other = copy.copy(self)
        vars(other).update(changes)
        vars(other)["model_dir"] = one_model_dir(other.model_dir)
        other._check()
        return other

    @property
    def cluster_spec(self) -> tf.train.ClusterSpec:
        """The tasks that train together. The evaluator is on its own."""
        jobs = {} if self.task_type == "evaluator" else self._tf_config.get("cluster", {})
        return tf.train.ClusterSpec({job: jobs[job] for job in jobs if job != "evaluator"})

    @property
    def task_type(self) -> str:
        return str(self._tf_config.get("task", {}).get("type", "worker"))

    @property
    def task_id(self) -> int:
        return int(self._tf_config.get("task", {}).get("index", 0))

    @property
    def global_id_in_cluster(self) -> int | None:
        """Counts from the chief through the workers to the parameter servers."""
        if self.task_type == "evaluator":
            return None
        order = (*_TRAINERS, "ps")
        return self._count(*order[: order.index(self.task_type)]) + self.task_id

    @property
    def is_chief(self) -> bool:
        return self.global_id_in_cluster == 0

    @property
    def num_ps_replicas(self) -> int:
        return self._count("ps")

    @property
    def num_worker_replicas(self) -> int:
        return 0 if self.task_type == "evaluator" else self._count(*_TRAINERS) or 1

    @property
    def master(self) -> str:
        """The server that training sessions connect to; empty outside a cluster."""
        if "session_master" in self._tf_config or self._count(*_TRAINERS, "ps") <= 1:
            return str(self._tf_config.get("session_master", ""))
        address = self.cluster_spec.task_address(self.task_type, self.task_id)
        return f"{self.protocol or 'grpc'}://{address}"

    @property
    def evaluation_master(self) -> str:
        return str(self._tf_config.get("eval_session_master", ""))

    @property
    def service(self) -> Any:
        return self._tf_config.get("service")

    def _count(self, *jobs: str) -> int:
        cluster = self.cluster_spec
        return sum(cluster.num_tasks(job) for job in jobs if job in cluster.jobs)

    def _check(self) -> None:
        for name in _COUNTS:
            check_number(f"RunConfig: {name}", getattr(self, name), at_least=0)
        if self.save_checkpoints_steps is not None and self.save_checkpoints_secs is not None:
            raise ValueError(
                "RunConfig takes one of save_checkpoints_steps and save_checkpoints_secs, got "
                f"{self.save_checkpoints_steps} and {self.save_checkpoints_secs}."
            )
        kinds = {"session_config": tf.compat.v1.ConfigProto, "tf_random_seed": int}
        for name, kind in kinds.items():
            if not isinstance(value := getattr(self, name), kind | None):
                raise ValueError(f"RunConfig: {name} must be of type {kind}, got {value!r}.")
        refuse("eval_distribute", self.eval_distribute, "Evaluation runs on one device.")
        refuse("experimental_distribute", self.experimental_distribute, "Use train_distribute.")
        self._check_cluster()
        if self.train_distribute is not None:
            strategies.check(self.train_distribute, self.num_worker_replicas, self.num_ps_replicas)
            refuse("device_fn", self.device_fn, "With train_distribute, the strategy places ops.")

    def _check_cluster(self) -> None:
        jobs = self._tf_config.get("cluster") or {"worker": ["this process"]}
        tasks = {"evaluator": ["this process"], **jobs}.get(self.task_type, [])
        leaders = self._count(*_CHIEFS)
        leaders += not leaders and (self.train_distribute is not None or not self.master)
        rules = {
            "only chief, master, worker, ps and evaluator jobs": jobs.keys()
            <= {*_TRAINERS, "ps", "evaluator"},
            "a task": "task" in self._tf_config or not self._tf_config.get("cluster"),
            "a task that is in its cluster": 0 <= self.task_id < len(tasks),
            "exactly one chief": leaders == 1,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"TF_CONFIG must have {rule}, got {self._tf_config}.")


def one_model_dir(*given: Any) -> str | None:
    """The directory, which may be given in several places if they agree."""
    paths = sorted({os.fsdecode(path) for path in given if path is not None})
    if len(paths) > 1 or paths == [""]:
        raise ValueError(f"model_dir must be one path wherever it is given, got {paths}.")
    return paths[0] if paths else None
