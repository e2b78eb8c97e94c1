"""Lets the real `tensorflow-estimator` 2.15 import on a later TensorFlow, as `tf.estimator`.

It needs a few private names that TensorFlow has since deleted. They serve TPU embeddings and the
coordinator of several workers, which stay out of reach.
"""

import importlib
import sys
import types
from collections.abc import Mapping
from typing import Any, NoReturn

import tensorflow as tf
from tensorflow.python.util import tf_export

_EMBEDDING_OPTIMIZERS = """Adagrad Adam Ftrl Momentum ProximalAdagrad RMSProp
    StochasticGradientDescent"""


def attach() -> None:
    if hasattr(tf.keras, "ops"):
        raise ImportError("--original needs Keras 2. Leave TF_USE_LEGACY_KERAS unset.")
    _allow_the_estimator_api()
    _stand_in(
        "distribute.estimator_training",
        init_run_config=_init_run_config,
        should_run_distribute_coordinator=lambda config: False,
    )
    parameters = {f"{name}Parameters": _TPUEmbedding for name in _EMBEDDING_OPTIMIZERS.split()}
    _stand_in("tpu.tpu_embedding", **parameters)
    _stand_in("tpu.tpu_embedding_gradient")
    _stand_in("tpu.session_support")
    vars(tf.compat.v1.tpu.experimental).update(parameters)
    for parent, form in ((tf, "v2"), (tf.compat.v1, "v1")):
        parent.estimator = importlib.import_module(f"tensorflow_estimator._api.{form}.estimator")


def _allow_the_estimator_api() -> None:
    tf_export.ESTIMATOR_API_NAME = name = "estimator"
    for table, suffix in ((tf_export.API_ATTRS, ""), (tf_export.API_ATTRS_V1, "_v1")):
        table[name] = types.SimpleNamespace(
            names=f"_{name}_api_names{suffix}", constants=f"_{name}_api_constants{suffix}"
        )


def _stand_in(path: str, **names: object) -> None:
    module = types.ModuleType(f"tensorflow.python.{path}")
    vars(module).update(names)
    package, _, name = module.__name__.rpartition(".")
    sys.modules[module.__name__] = module
    setattr(importlib.import_module(package), name, module)


def _init_run_config(config: Any, tf_config: Mapping[str, object]) -> None:
    """For a `RunConfig` with a strategy, which works on one machine."""
    if tf_config.get("cluster") or config._experimental_distribute:
        raise ValueError("--original cannot use a strategy on several machines. Run without it.")
    config._init_distributed_setting_from_environment_var(tf_config)


class _TPUEmbedding:
    def __init__(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError("TPU embeddings need TensorFlow 2.15 itself.")
