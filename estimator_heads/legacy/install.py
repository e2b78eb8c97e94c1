"""`install()`: this library under the names that `tf.estimator` had."""

import importlib
import sys

import tensorflow as tf

from estimator_heads import compat
from estimator_heads.compat import keras_compat
from estimator_heads.compat.patching import Function, patch
from estimator_heads.legacy import old_modules
from estimator_heads.models.dense_features import DenseFeatures
from estimator_heads.runner.input_position import CheckpointInputPipelineHook

_USE_KERAS_2 = (
    "It needs Keras 2: install tf-keras, and run the program with `estimator-heads run` or with "
    "TF_USE_LEGACY_KERAS=1."
)


def install() -> None:
    """Provides `tf.estimator` and its private import paths, unless TensorFlow has its own.

    It also puts back `tf.data.experimental.CheckpointInputPipelineHook`, `tf.keras.estimator` and,
    on Keras 3, `tf.keras.layers.DenseFeatures`. Call it before the code that uses those names.
    Calling it again changes nothing.

    Example:
        ```
        import estimator_heads as eh; eh.install()
        estimator = tf.estimator.Estimator(model_fn)
        ```
    """
    if compat.HAS_ESTIMATOR or "tensorflow.estimator" in sys.modules:
        return
    forms = {"": (tf, "v2"), ".compat.v1": (tf.compat.v1, "v1"), ".compat.v2": (tf.compat.v2, "v2")}
    for suffix, (attribute, form) in forms.items():
        estimator = old_modules.provide(f"tensorflow{suffix}.estimator", form)
        # `import tensorflow.compat.v1` can make another module than the attribute `tf.compat.v1`.
        for parent in (attribute, importlib.import_module(f"tensorflow{suffix}")):
            parent.estimator = estimator  # type: ignore[union-attr]
            parent.data.experimental.CheckpointInputPipelineHook = CheckpointInputPipelineHook
    private = old_modules.provide("tensorflow.python.estimator", "private")
    vars(sys.modules["tensorflow.python"])["estimator"] = private
    old_modules.provide("tensorflow_estimator", "package")
    vars(tf)["__getattr__"] = _advise_tf1
    for keras in (tf.keras, tf.compat.v1.keras):
        keras.estimator = old_modules.provide("tensorflow.keras.estimator", "private.keras_lib")
    if keras_compat.KERAS_3:
        tf.keras.layers.DenseFeatures = DenseFeatures
        patch(type(tf.compat.v1.layers), "__getattr__", _advise_keras_2)


def _advise_tf1(name: str) -> None:
    """Is asked for any name that `tensorflow` lacks."""
    was_in_tf1 = name == "contrib" or (name[0] != "_" and hasattr(tf.compat.v1, name))
    message = f"module 'tensorflow' has no attribute {name!r}"
    if was_in_tf1:
        message += ". It is TensorFlow 1's: run the program with `estimator-heads run --tf1`."
    raise AttributeError(message)


def _advise_keras_2(original: Function, module: object, name: str) -> object:
    """Wraps the lookup of `tf.compat.v1.layers` and `tf.compat.v1.nn.rnn_cell`."""
    try:
        return original(module, name)
    except AttributeError as error:
        if "Keras 3" not in str(error):
            raise
        raise AttributeError(f"{error} {_USE_KERAS_2}") from None
