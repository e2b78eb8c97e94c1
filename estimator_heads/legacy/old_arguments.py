"""Names of `tf.contrib` that TensorFlow has kept under other arguments."""

from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow.python.ops import lookup_ops

from estimator_heads.replicated.devices import warn_of_missing_gpus

_distribute = tf.compat.v1.distribute
Transformation = Callable[[tf.data.Dataset], tf.data.Dataset]


def batch_and_drop_remainder(batch_size: int) -> Transformation:
    return lambda dataset: dataset.batch(batch_size, drop_remainder=True)


def padded_batch_and_drop_remainder(
    batch_size: int, padded_shapes: object, padding_values: object = None
) -> Transformation:
    return lambda dataset: dataset.padded_batch(batch_size, padded_shapes, padding_values, True)


def sloppy_interleave(
    map_func: Callable[..., tf.data.Dataset], cycle_length: int, block_length: int = 1
) -> Transformation:
    return lambda dataset: dataset.interleave(
        map_func, cycle_length, block_length, tf.data.AUTOTUNE, deterministic=False
    )


def index_table_from_tensor(mapping: object = None, *args: object, **kwargs: object) -> object:
    words = kwargs.pop("vocabulary_list", mapping)
    return lookup_ops.index_table_from_tensor(words, *args, **kwargs)


def index_to_string_table_from_tensor(
    mapping: object = None, *args: object, **kwargs: object
) -> object:
    words = kwargs.pop("vocabulary_list", mapping)
    return lookup_ops.index_to_string_table_from_tensor(words, *args, **kwargs)


class MirroredStrategy(_distribute.MirroredStrategy):  # type: ignore[misc, name-defined]
    """A count of 0 GPUs means the CPU. Sharding and prefetching no longer need a switch."""

    def __init__(
        self,
        devices: Sequence[str] | None = None,
        num_gpus: int | None = None,
        num_gpus_per_worker: int | None = None,
        cross_device_ops: tf.distribute.CrossDeviceOps | None = None,
        auto_shard_dataset: bool = False,
        cross_tower_ops: tf.distribute.CrossDeviceOps | None = None,
        prefetch_on_device: bool | None = None,
    ) -> None:
        counts = [count for count in (num_gpus, num_gpus_per_worker) if count is not None]
        if len(counts) + (devices is not None) > 1:
            raise ValueError(
                "MirroredStrategy takes one of devices, num_gpus and num_gpus_per_worker."
            )
        if counts:
            devices = [f"/gpu:{index}" for index in range(counts[0])] or ["/cpu:0"]
        ops = cross_device_ops or cross_tower_ops
        if warn_of_missing_gpus("MirroredStrategy", devices or []):
            ops = _distribute.ReductionToOneDevice()  # A collective would wait for the missing.
        super().__init__(devices, ops)


def collective_all_reduce_strategy(
    num_gpus_per_worker: int = 0, communication: object = None
) -> tf.distribute.Strategy:
    """Each worker uses all the GPUs that it sees."""
    experimental = _distribute.experimental
    return experimental.MultiWorkerMirroredStrategy(*[communication] * (communication is not None))


def parameter_server_strategy(num_gpus_per_worker: int = 0) -> tf.distribute.Strategy:
    """Each worker uses all the GPUs that it sees."""
    return _distribute.experimental.ParameterServerStrategy()


def all_reduce_cross_device_ops(
    all_reduce_alg: str = "nccl",
    num_packs: int = 1,
    agg_small_grads_max_bytes: int = 0,
    agg_small_grads_max_group: int = 10,
) -> tf.distribute.CrossDeviceOps:
    is_nccl = all_reduce_alg == "nccl"
    kind = _distribute.NcclAllReduce if is_nccl else _distribute.HierarchicalCopyAllReduce
    return kind(num_packs)
