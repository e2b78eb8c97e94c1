"""Runs the shards of a TPU job as towers, on this machine's GPUs or CPUs.

On a TPU each core has its own copy of the variables, and the first core's is the one that is saved.
Towers share one copy, which only the lead writes.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence

import tensorflow as tf

from estimator_heads import compat, graphs
from estimator_heads.compat import graph_internals
from estimator_heads.distribute import cross_shard
from estimator_heads.replicated import devices as placement
from estimator_heads.replicated import split
from estimator_heads.replicated.tower import Tower, Towers
from estimator_heads.runner import sessions
from estimator_heads.specs.modes import Reduction
from estimator_heads.tpu.config import RunConfig
from estimator_heads.tpu.recording import Copy, Recording
from estimator_heads.tpu.shard import Shard
from estimator_heads.type_aliases import Hook


@dataclasses.dataclass(frozen=True)
class LocalDevices:
    """A shard on each of `devices`. The first also holds the variables."""

    devices: Sequence[str]
    jit_compile: bool = False
    host = placement.HOST

    @property
    def count(self) -> int:
        return len(self.devices)

    def session_settings(self, config: RunConfig) -> RunConfig:
        """The config for a session on this machine, with as many CPUs as the devices name."""
        proto = sessions.session_config(config)
        specs = map(tf.DeviceSpec.from_string, self.devices)
        needed = [(spec.device_index or 0) + 1 for spec in specs if spec.device_type == "CPU"]
        proto.device_count["CPU"] = max([proto.device_count.get("CPU", 1), *needed])
        return config.on_this_machine().replace(session_config=proto)

    @property
    def variable_device(self) -> str:
        return self.devices[0]

    def hooks(self) -> list[Hook]:
        return []

    def run(
        self, shard: Shard, batches: Sequence[Sequence[tf.Tensor]]
    ) -> tuple[list[list[tf.Tensor]], tf.Operation]:
        """Builds a step. Returns what each shard sends, and an op that makes the writes."""
        _check_kernels(shard.recording)
        sums = [op for op in shard.recording.ops if cross_shard.is_a_sum(op)]
        for_the_lead = [*shard.sent, *(op.inputs[0] for op in sums)]
        following = Recording(shard.recording.inputs, [*for_the_lead, *sums])
        writes = [op for op in following.ops if _can_be_left_to_the_lead(op)]
        parts = [split.Shard(batch, 1, 1 / self.count, None, list(batch)) for batch in batches]
        towers, copies = Towers(parts, self.devices[0], Reduction.SUM), list[Copy]()
        with tf.compat.v1.device(towers.place):
            for index in reversed(range(self.count)):
                with (tower := Tower(towers, index, self.devices[index])).building():
                    edit = functools.partial(self._edit, index, set(writes) if index else set())
                    recording = following if index else shard.recording
                    copies.insert(0, recording.replay(batches[index], edit))
                    _connect(tower, copies[0])
            if self.count > 1:
                _order_writes(copies, following, for_the_lead, writes)
        done = tf.group([copies[0][op] for op in shard.effects])
        return [[each[tensor] for tensor in shard.sent] for each in copies], done

    def _edit(
        self,
        index: int,
        skipped: Collection[tf.Operation],
        op: tf.Operation,
        node: tf.compat.v1.NodeDef,
    ) -> None:
        if op in skipped:  # It keeps its place in the order, and does nothing.
            node.input[:] = ["^" + name.lstrip("^").partition(":")[0] for name in node.input]
            node.op = "NoOp"
            node.attr.clear()
        elif "seed2" in node.attr and (node.attr["seed"].i or node.attr["seed2"].i):
            node.attr["seed2"].i += index << 32  # Each core of a TPU has noise of its own.
        if self.jit_compile:
            node.attr["_XlaCompile"].b = True
            node.attr["_XlaScope"].s = f"shard_{index}".encode()


def _check_kernels(recording: Recording) -> None:
    for op in recording.ops:
        is_a_tpus = "TPU" in op.type or op.type.startswith(("AllToAll", "CollectivePermute", "Xla"))
        if is_a_tpus and not compat.has_kernel(op, "CPU"):
            raise ValueError(f"TPUEstimator: only a TPU can run {op.name!r} ({op.type}).")


def _can_be_left_to_the_lead(op: tf.Operation) -> bool:
    """Whether this is a write that gives no value which a shard could need."""
    return _is_a_write(op) and not op.outputs


def _is_a_write(op: tf.Operation) -> bool:
    return bool(graphs.written_handles(op)) and not graph_internals.is_in_a_v1_loop(op)


def _connect(tower: Tower, copy: Copy) -> None:
    """Gives the stand-ins their values. The lead, which is built last, adds up each sum."""
    for op in copy.ops.values():
        if cross_shard.is_the_index(op):
            graph_internals.rewire(op, 0, tf.constant(tower.index))
        elif cross_shard.is_a_sum(op) and (by_tower := tower.exchange("sum", op)):
            for group in cross_shard.groups_of(op):
                with tower.towers.merging():
                    total = tf.add_n([by_tower[index].inputs[0] for index in group])
                for index in group:
                    graph_internals.rewire(by_tower[index], 0, total)


def _order_writes(
    copies: Sequence[Copy],
    following: Recording,
    results: Sequence[tf.Tensor],
    skipped: Sequence[tf.Operation],
) -> None:
    """Has every shard see each of the lead's writes at the point where it would make its own."""
    lead, *others = copies
    finished = tf.group([other[tensor] for other in others for tensor in results])
    for op in lead.ops.keys() - following.ops:
        if _is_a_write(op):
            graph_internals.add_control_input(lead[op], finished)
    for op in skipped:
        for other in others:
            for earlier in other[op].control_inputs:
                graph_internals.add_control_input(lead[op], earlier)
    for op in skipped:
        for other in others:
            graph_internals.add_control_input(other[op], lead[op])
