"""`RunConfig`: how to run a model, and which part of a cluster this process is."""

import copy
import dataclasses
import json
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

import tensorflow as tf

from estimator_heads import validation
from estimator_heads.runner import strategies
from estimator_heads.type_aliases import Path

if TYPE_CHECKING:
    from typing_extensions import Unpack

UNSET: Any = object()
"""The default of the two checkpoint intervals, for which `None` has a meaning of its own."""

_Config = TypeVar("_Config", bound="RunConfig")
_CHIEFS = ("chief", "master")
_TRAINERS = (*_CHIEFS, "worker")
_NON_NEGATIVE_SETTINGS = (
    "save_summary_steps",
    "save_checkpoints_steps",
    "save_checkpoints_secs",
    "keep_checkpoint_max",
    "keep_checkpoint_every_n_hours",
    "log_step_count_steps",
    "experimental_max_worker_delay_secs",
    "session_creation_timeout_secs",
)


class Settings(TypedDict, total=False):
    """The arguments of `RunConfig.replace`, for editors and type checkers."""

    model_dir: Path | None
    tf_random_seed: int | None
    save_summary_steps: int | None
    save_checkpoints_steps: int | None
    save_checkpoints_secs: float | None
    session_config: tf.compat.v1.ConfigProto | None
    keep_checkpoint_max: int | None
    keep_checkpoint_every_n_hours: float | None
    log_step_count_steps: int | None
    train_distribute: tf.distribute.Strategy | None
    device_fn: Callable[[tf.Operation], str] | None
    protocol: str | None
    eval_distribute: None
    experimental_distribute: None
    experimental_max_worker_delay_secs: float | None
    session_creation_timeout_secs: float
    checkpoint_save_graph_def: bool


@dataclasses.dataclass(frozen=True, eq=False)
class RunConfig:
    """The settings of an `Estimator`. The cluster, if any, is read from `TF_CONFIG`.

    Args:
        model_dir: For checkpoints and summaries. A path of any kind, which is kept as a string.
        tf_random_seed: Seeds every graph, so that a run can be repeated.
        save_summary_steps: How often to write summaries, or `None` for never.
        save_checkpoints_steps: How often to save, in steps.
        save_checkpoints_secs: How often to save, in seconds. Give at most one of the two intervals.
            With neither, it is 600. If the only one given is `None`, nothing is saved.
        session_config: For every session. The default allows soft placement.
        keep_checkpoint_max: How many of the newest checkpoints to keep. `None` or 0 keeps all.
        keep_checkpoint_every_n_hours: One older checkpoint is also kept for each such period.
        log_step_count_steps: How often to log the loss and the speed, or `None` for never.
        train_distribute: A `MirroredStrategy`, `MultiWorkerMirroredStrategy` or
            `OneDeviceStrategy` to train under.
        device_fn: Gives each training op's device. The default puts variables on the parameter
            servers, if there are any.
        protocol: How a cluster's tasks talk. Defaults to `grpc`.
        eval_distribute: Not supported.
        experimental_distribute: Not supported.
        experimental_max_worker_delay_secs: With parameter servers, `train_and_evaluate` starts the
            workers 5 seconds apart, but none later than this. Defaults to 60.
        session_creation_timeout_secs: How long a worker waits for the chief to set up the model.
        checkpoint_save_graph_def: Whether to write `graph.pbtxt`, and each checkpoint's graph.

    Example:
        `RunConfig(save_checkpoints_steps=1000, train_distribute=tf.distribute.MirroredStrategy())`
    """

    model_dir: Any = None
    tf_random_seed: int | None = None
    save_summary_steps: int | None = 100
    save_checkpoints_steps: int | None = UNSET
    save_checkpoints_secs: float | None = UNSET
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
        fields = vars(self)  # The class is frozen, so its attributes cannot be assigned.
        fields["_tf_config"] = json.loads(os.environ.get("TF_CONFIG") or "{}")
        fields["model_dir"] = one_model_dir(self.model_dir, self._tf_config.get("model_dir"))
        if self.save_checkpoints_steps is UNSET and self.save_checkpoints_secs is UNSET:
            fields["save_checkpoints_secs"] = 600
        for name in ("save_checkpoints_steps", "save_checkpoints_secs"):
            if fields[name] is UNSET:
                fields[name] = None
        self._check()

    def replace(self: _Config, **changes: "Unpack[Settings]") -> _Config:
        """A copy with some settings changed. Setting one checkpoint interval clears the other.

        Example:
            `config.replace(save_checkpoints_steps=100)`
        """
        names = [field.name for field in dataclasses.fields(self)]
        if unknown := sorted(changes.keys() - names):
            raise ValueError(f"RunConfig.replace takes any of {names}, got {unknown}.")
        other = copy.copy(self)
        if changes.get("save_checkpoints_steps") or changes.get("save_checkpoints_secs"):
            vars(other).update(save_checkpoints_steps=None, save_checkpoints_secs=None)
        vars(other).update(changes)
        vars(other)["model_dir"] = one_model_dir(other.model_dir)
        other._check()
        return other

    @property
    def cluster_spec(self) -> tf.train.ClusterSpec:
        """The tasks that train together. It leaves out the evaluator, for which it is empty."""
        jobs = {} if self.task_type == "evaluator" else self._tf_config.get("cluster", {})
        return tf.train.ClusterSpec({job: jobs[job] for job in jobs if job != "evaluator"})

    @property
    def task_type(self) -> str:
        """This task's job: `chief`, `master`, `worker`, `ps` or `evaluator`."""
        return str(self._tf_config.get("task", {}).get("type", "worker"))

    @property
    def task_id(self) -> int:
        """This task's index within its job."""
        return int(self._tf_config.get("task", {}).get("index", 0))

    @property
    def global_id_in_cluster(self) -> int | None:
        """This task's index in the order chief, workers, parameter servers."""
        if self.task_type == "evaluator":
            return None
        order = (*_TRAINERS, "ps")
        earlier_jobs = order[: order.index(self.task_type)]
        return self._count_tasks(*earlier_jobs) + self.task_id

    @property
    def is_chief(self) -> bool:
        """Whether this task initializes the model and writes its checkpoints and summaries."""
        return self.global_id_in_cluster == 0

    @property
    def num_ps_replicas(self) -> int:
        """How many parameter servers there are."""
        return self._count_tasks("ps")

    @property
    def num_worker_replicas(self) -> int:
        """How many tasks train, the chief included."""
        return 0 if self.task_type == "evaluator" else self._count_tasks(*_TRAINERS) or 1

    @property
    def master(self) -> str:
        """The server that training sessions connect to; empty outside a cluster."""
        if "session_master" in self._tf_config or self._count_tasks(*_TRAINERS, "ps") <= 1:
            return str(self._tf_config.get("session_master", ""))
        address = self.cluster_spec.task_address(self.task_type, self.task_id)
        return f"{self.protocol or 'grpc'}://{address}"

    @property
    def evaluation_master(self) -> str:
        """The server that evaluation and prediction connect to; empty for this process."""
        return str(self._tf_config.get("eval_session_master", ""))

    @property
    def service(self) -> Any:
        """The `service` entry of `TF_CONFIG`, which is there for the program's own use."""
        return self._tf_config.get("service")

    def _count_tasks(self, *jobs: str) -> int:
        cluster = self.cluster_spec
        return sum(cluster.num_tasks(job) for job in jobs if job in cluster.jobs)

    def _check(self) -> None:
        for name in _NON_NEGATIVE_SETTINGS:
            validation.optional_number("RunConfig", name, getattr(self, name), least=0)
        if self.save_checkpoints_steps is not None and self.save_checkpoints_secs is not None:
            raise ValueError(
                "RunConfig takes one of save_checkpoints_steps and save_checkpoints_secs, got "
                f"{self.save_checkpoints_steps} and {self.save_checkpoints_secs}."
            )
        kinds = {"session_config": tf.compat.v1.ConfigProto, "tf_random_seed": int}
        for name, kind in kinds.items():
            if not isinstance(value := getattr(self, name), kind | None):
                raise ValueError(f"RunConfig: {name} must be of type {kind}, got {value!r}.")
        validation.unsupported(
            "RunConfig", "eval_distribute", self.eval_distribute, "Evaluation runs on one device."
        )
        validation.unsupported(
            "RunConfig",
            "experimental_distribute",
            self.experimental_distribute,
            "Use train_distribute.",
        )
        self._check_cluster()
        if self.train_distribute is not None:
            strategies.check(self.train_distribute, self.num_worker_replicas, self.num_ps_replicas)
            validation.unsupported(
                "RunConfig",
                "device_fn",
                self.device_fn,
                "With train_distribute, the strategy places ops.",
            )

    def _check_cluster(self) -> None:
        cluster = self._tf_config.get("cluster")
        jobs = cluster or {"worker": ["this process"]}
        # An evaluator need not be listed, since no other task connects to it.
        own_job = {"evaluator": ["this process"], **jobs}.get(self.task_type, [])
        chiefs = self._count_tasks(*_CHIEFS)
        if not chiefs and (self.train_distribute is not None or not self.master):
            chiefs = 1  # Under a strategy, or when it is alone, the first worker acts as the chief.
        known_jobs = {*_TRAINERS, "ps", "evaluator"}
        rules = {
            "only chief, master, worker, ps and evaluator jobs": jobs.keys() <= known_jobs,
            "a task": "task" in self._tf_config or not cluster,
            "a task that is in its cluster": 0 <= self.task_id < len(own_job),
            "exactly one chief": chiefs == 1,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"TF_CONFIG must have {rule}, got {self._tf_config}.")


def one_model_dir(*given: Path | None) -> str | None:
    """The directory, which may be given in several places if they agree."""
    paths = sorted({os.fsdecode(path) for path in given if path is not None})
    if len(paths) > 1 or paths == [""]:
        raise ValueError(f"model_dir must be one path wherever it is given, got {paths}.")
    return paths[0] if paths else None
