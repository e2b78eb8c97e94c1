"""A `TPUClusterResolver` for programs that always make one, although their devices are here."""

import importlib
import sys

import tensorflow as tf

_NAME = "TPUClusterResolver"
# TensorFlow's own would be imported from these later, if they were not replaced in now.
_MODULES = (
    "tensorflow.python.distribute.cluster_resolver",
    "tensorflow.python.distribute.cluster_resolver.tpu_cluster_resolver",
    "tensorflow.python.distribute.cluster_resolver.tpu.tpu_cluster_resolver",
)


class TPUClusterResolver(tf.distribute.cluster_resolver.SimpleClusterResolver):  # type: ignore[misc]
    """Names this machine, whatever TPU it is given. It opens no connection."""

    def __init__(self, tpu: object = None, *args: object, **kwargs: object) -> None:
        super().__init__(tf.train.ClusterSpec({}), master="", task_type="worker", task_id=0)

    def get_master(self) -> str:
        return ""

    def get_job_name(self) -> None:
        return None


def stand_in() -> None:
    """Puts ours in every module that has TensorFlow's, which would call a cloud's services."""
    real = tf.distribute.cluster_resolver.TPUClusterResolver
    public = [each.distribute.cluster_resolver for each in (tf, tf.compat.v1, tf.compat.v2)]
    loaded = [module for name, module in sys.modules.items() if name.startswith("tensorflow")]
    for module in (*public, *map(importlib.import_module, _MODULES), *loaded):
        # Asking a module for a name that it lacks could make it load something.
        if module in public or getattr(module, "__dict__", {}).get(_NAME) is real:
            setattr(module, _NAME, TPUClusterResolver)
