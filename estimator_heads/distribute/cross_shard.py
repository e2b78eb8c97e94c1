"""The two ops by which a TPU shard knows of the others, and stand-ins for them.

Only a TPU has kernels for `cross_replica_sum` and `replica_id`. Inside `recording_a_shard` each
gives a marked identity instead. Whoever runs the shard then connects that to the real thing.
"""

import contextlib
import contextvars
from collections.abc import Iterator

import tensorflow as tf

from estimator_heads import compat
from estimator_heads.compat import graph_internals
from estimator_heads.compat.patching import Function, holding, patch

_GROUPS, _INDEX = "_cross_shard_groups", "_shard_index"
_recorded: contextvars.ContextVar[tf.Graph | None] = contextvars.ContextVar("graph", default=None)


@contextlib.contextmanager
def recording_a_shard(count: int) -> Iterator[None]:
    """Builds ops in the current graph as they would be built for one of `count` TPU shards."""
    with holding(_recorded, tf.compat.v1.get_default_graph()), compat.as_a_tpu_shard(count):
        yield


def is_a_sum(op: tf.Operation) -> bool:
    """Whether an op sums across shards, or stands in for one that does."""
    return bool(op.type == "CrossReplicaSum" or _is_marked(op, _GROUPS))


def is_the_index(op: tf.Operation) -> bool:
    """Whether an op stands in for the shard's number."""
    return _is_marked(op, _INDEX)


def groups_of(stand_in: tf.Operation) -> list[list[int]]:
    """The sets of shards within which a sum is taken."""
    return list(tf.make_ndarray(stand_in.node_def.attr[_GROUPS].tensor).tolist())


def _is_marked(op: tf.Operation, mark: str) -> bool:
    return bool(op.type == "Identity" and mark in op.node_def.attr)


def _stand_in(value: tf.Tensor, name: str, mark: str, detail: object) -> tf.Tensor:
    if tf.compat.v1.get_default_graph() is not _recorded.get() or graph_internals.is_in_a_v1_loop():
        raise ValueError(
            "TPUEstimator: shards cannot exchange values inside a tf.function, a loop or a v2 "
            "branch. Call cross_replica_sum, a CrossShardOptimizer or a head outside it."
        )
    marked = tf.raw_ops.Identity(input=value, name=name)
    attribute = tf.compat.v1.AttrValue(tensor=tf.make_tensor_proto(detail, tf.int32))
    graph_internals.set_attribute(marked.op, mark, attribute)
    return marked


def _sum(
    original: Function, input: tf.Tensor, group_assignment: object, name: str | None = None
) -> tf.Tensor:
    if _recorded.get() is None:
        return original(input, group_assignment, name=name)
    groups = tf.get_static_value(tf.convert_to_tensor(group_assignment))

    def summed(value: tf.Tensor) -> tf.Tensor:
        # Every shard uses the sum, so its gradient is a sum over the shards too.
        own = tf.custom_gradient(lambda x: (tf.identity(x), summed))(tf.convert_to_tensor(value))
        return _stand_in(own, "cross_shard_sum", _GROUPS, groups)

    return summed(input)


def _index(original: Function, name: str | None = None) -> tf.Tensor:
    if _recorded.get() is None:
        return original(name=name)
    unknown = tf.compat.v1.placeholder_with_default(0, [])  # A constant would be folded away.
    return _stand_in(unknown, "shard_index", _INDEX, 0)


patch(*compat.cross_replica_sum_function(), _sum)
patch(*compat.replica_id_function(), _index)
