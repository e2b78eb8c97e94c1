"""The `host_call` of a training step, which an engine runs from inside its loop."""

from typing import NamedTuple

import tensorflow as tf

from estimator_heads import graphs
from estimator_heads.tpu.shard import Shard


class HostStep(NamedTuple):
    """The call, built once on placeholders.

    Attributes:
        tensors: The shard's tensors that it takes.
        placeholders: For each of those, what stands for all the shards' values, joined.
        op: Makes the call.
        every: It runs at the first step of a loop, and then at intervals of this many steps.
    """

    tensors: list[tf.Tensor]
    placeholders: list[tf.Tensor]
    op: tf.Operation
    every: int


def host_step(shard: Shard, count: int, every: int) -> HostStep | None:
    """Builds the `host_call` for `count` shards, if there is one."""
    if "host_call" not in shard.host_calls:
        return None
    tensors, placeholders = list[tf.Tensor](), list[tf.Tensor]()

    def stand_in(tensor: tf.Tensor) -> tf.Tensor:
        shape = shard.joined(tensor, [shard.sent] * count).shape
        tensors.append(tensor)
        placeholders.append(tf.compat.v1.placeholder(tensor.dtype, shape))
        return placeholders[-1]

    op = tf.group(graphs.ops_of(shard.call_host("host_call", stand_in)))
    return HostStep(tensors, placeholders, op, every)
