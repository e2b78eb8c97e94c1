"""Reads `TF_CONFIG`: the tasks of a job, and which of them this process is."""

import json
import os
from collections.abc import Mapping

import tensorflow as tf

CHIEFS = ("chief", "master")
TRAINERS = (*CHIEFS, "worker")


class Cluster:
    """What `TF_CONFIG` says when this is made. Without it, the process is a worker by itself."""

    def __init__(self) -> None:
        self._text = os.environ.get("TF_CONFIG") or "{}"
        try:
            self.entries = json.loads(self._text)
            self._jobs = self.entries.get("cluster") or {}
            task = self.entries.get("task") or {}
            self.task_type = str(task.get("type", "worker"))
            self.task_id = int(task.get("index", 0))
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(
                f"TF_CONFIG must be a JSON object whose task has a whole index, got {self._text}: "
                f"{error}"
            ) from None

    @property
    def jobs(self) -> Mapping[str, list[str]]:
        """The addresses by job. An evaluator reads files only, so it sees none."""
        return {} if self.task_type == "evaluator" else self._jobs

    @property
    def training_spec(self) -> tf.train.ClusterSpec:
        """The tasks that run servers. A session would wait for any other that it was told of."""
        return tf.train.ClusterSpec({j: self.jobs[j] for j in (*TRAINERS, "ps") if self.count(j)})

    def count(self, *jobs: str) -> int:
        return sum(len(self.jobs.get(job, ())) for job in jobs)

    @property
    def global_id(self) -> int | None:
        """This task's place among the chief, the other jobs by name, and the parameter servers."""
        if self.task_type == "evaluator":
            return None
        order = sorted({*self.jobs, self.task_type}, key=lambda j: (j not in CHIEFS, j == "ps", j))
        return self.count(*order[: order.index(self.task_type)]) + self.task_id

    @property
    def trainer_id(self) -> int | None:
        """This task's place among those that train, if it is one."""
        if self.task_type not in TRAINERS:
            return None
        return self.task_id + (0 if self.task_type in CHIEFS else self.count(*CHIEFS))

    @property
    def address(self) -> str:
        """This task's own server, unless it is alone."""
        if len(self.jobs) <= 1 and self.count(*self.jobs) <= 1:
            return ""
        spec = tf.train.ClusterSpec(self.jobs)
        return f"grpc://{spec.task_address(self.task_type, self.task_id)}"

    @property
    def trains_alone(self) -> bool:
        return self.count(*TRAINERS, "ps") <= 1

    @property
    def device_filters(self) -> list[str]:
        """The tasks that this one talks to. It would otherwise wait for all, and fail with any."""
        own = {
            **{chief: [f"/job:{chief}"] for chief in CHIEFS},
            "worker": [f"/job:worker/task:{self.task_id}"],
            "ps": ["/job:worker", "/job:chief", "/job:master"],
        }.get(self.task_type)
        return ["/job:ps", *own] if own and self.jobs else []

    def check(self, has_a_strategy: bool) -> None:
        own_job = (self._jobs or {"worker": ["this process"]}).get(self.task_type, ())
        # An evaluator need not be listed, since no other task connects to it.
        is_listed = self.task_id < len(own_job) or self.task_type == "evaluator"
        # Under a strategy, or when it is alone, the first worker acts as the chief.
        needs_a_chief = not (has_a_strategy or self.trains_alone)
        chiefs = self.count(*CHIEFS)
        rules = {
            "a task": "task" in self.entries or not self._jobs,
            "a task that is in its cluster": self.task_id >= 0 and is_listed,
            "exactly one chief": chiefs == 1 or (chiefs == 0 and not needs_a_chief),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"TF_CONFIG must have {rule}, got {self._text}.")
