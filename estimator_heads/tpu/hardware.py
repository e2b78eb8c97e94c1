"""Runs the shards of a job on a TPU. This is the only part that needs one, and none has run it."""

import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from estimator_heads import compat
from estimator_heads.compat import graph_internals
from estimator_heads.distribute import cross_shard
from estimator_heads.hooks import Coordinator, Session
from estimator_heads.runner import sessions
from estimator_heads.tpu.config import RunConfig
from estimator_heads.tpu.shard import Shard
from estimator_heads.type_aliases import Hook

_tpu = tf.compat.v1.tpu


@dataclasses.dataclass(frozen=True)
class Tpu:
    """A shard on each of `count` cores.

    Attributes:
        job: The job of the TPU's hosts, or `None` if this machine is its host.
    """

    count: int
    job: str | None = None

    @classmethod
    def named_by(cls, config: RunConfig) -> "Tpu":
        """Asks the config's `master` which cores it has."""
        proto = _session_config(config)
        with tf.compat.v1.Session(config.master, tf.Graph(), proto) as session:
            names = [each.name for each in session.list_devices() if each.device_type == "TPU"]
        wanted = config.tpu_config.num_shards
        if not names or wanted not in (None, len(names)):
            raise ValueError(
                f"TPUEstimator: use_tpu=True needs {wanted or 'some'} TPU cores at the master "
                f"{config.master!r}, got {len(names)}. To run on this machine, pass "
                "devices=['/gpu:0', ...] or use_tpu=False."
            )
        return cls(
            len(names), config.tpu_config.tpu_job_name or tf.DeviceSpec.from_string(names[0]).job
        )

    @property
    def host(self) -> str:
        return str(tf.DeviceSpec(self.job, 0, 0, "CPU", 0).to_string())

    @property
    def variable_device(self) -> str:
        """The host, since variables are restored before the TPU is started."""
        return self.host

    def session_settings(self, config: RunConfig) -> RunConfig:
        """The config for a session that sees every host of the TPU."""
        return config.replace(session_config=_session_config(config))

    def hooks(self) -> list[Hook]:
        return [_StartTheTpu(self.job)]

    def run(
        self, shard: Shard, batches: Sequence[Sequence[tf.Tensor]]
    ) -> tuple[list[list[tf.Tensor]], tf.Operation]:
        """Builds a step. Returns what each shard sends, and an op that makes the writes."""
        sent = _tpu.replicate(functools.partial(_computation, shard), list(map(list, batches)))
        return sent, tf.group(sent)


def _session_config(config: RunConfig) -> tf.compat.v1.ConfigProto:
    proto = sessions.session_config(config)
    if config.cluster is not None and (jobs := config.cluster.cluster_spec()):
        proto.cluster_def.CopyFrom(jobs.as_cluster_def())
    return proto


def _computation(shard: Shard, *inputs: tf.Tensor) -> list[tf.Tensor | tf.Operation]:
    copy = shard.recording.replay(inputs)
    for op in copy.ops.values():
        if cross_shard.is_the_index(op):
            graph_internals.rewire(op, 0, compat.tpu_shard_index())
        elif cross_shard.is_a_sum(op):
            total = _tpu.cross_replica_sum(op.inputs[0], cross_shard.groups_of(op))
            graph_internals.rewire(op, 0, total)
    return [copy[each] for each in (*shard.sent, *shard.effects)]


class _StartTheTpu(Hook):  # type: ignore[misc]
    def __init__(self, job: str | None) -> None:
        self._start, self._stop = _tpu.initialize_system(job=job), _tpu.shutdown_system(job)

    def after_create_session(self, session: Session, coord: Coordinator) -> None:
        session.run(self._start)

    def end(self, session: Session) -> None:
        session.run(self._stop)
