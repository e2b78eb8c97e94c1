"""Makes `import tensorflow` give TensorFlow 1: `tf.compat.v1`, its behaviour and `tf.contrib`."""

import importlib.abc
import sys
import types
from collections.abc import Sequence
from importlib import machinery

import tensorflow as tf

from estimator_heads import compat
from estimator_heads.compat import graph_internals, keras_compat
from estimator_heads.compat.patching import Function, patch_object
from estimator_heads.legacy import old_modules

_WRITTEN_FOR_TF2 = ("estimator_heads", "keras", "tensorflow_estimator", "tf_keras")


class _TensorFlow1(types.ModuleType):
    def __getattr__(self, name: str) -> object:
        return getattr(tf.compat.v1, name)

    def __dir__(self) -> list[str]:
        return dir(tf.compat.v1)


class _WithTensorFlow2(importlib.abc.MetaPathFinder):
    """Gives the real TensorFlow to later imports of this library, the real Estimator and Keras."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        is_ours = fullname.partition(".")[0] in _WRITTEN_FOR_TF2
        spec = machinery.PathFinder.find_spec(fullname, path) if is_ours else None
        if spec is not None and spec.origin:
            patch_object(spec.loader, "exec_module", _with_the_real_tensorflow)
        return spec


def _with_the_real_tensorflow(execute: Function, module: types.ModuleType) -> None:
    pretender, sys.modules["tensorflow"] = sys.modules["tensorflow"], tf
    try:
        execute(module)
    finally:
        sys.modules["tensorflow"] = pretender


def pretend() -> None:
    """Modules that have imported TensorFlow already keep the real one."""
    sys.meta_path.insert(0, _WithTensorFlow2())
    tf.compat.v1.disable_v2_behavior()
    graph_internals.restore_the_name_of_tensor()
    module = _TensorFlow1("tensorflow", tf.__doc__)
    vars(module).update(
        {name: getattr(tf, name) for name in ("__file__", "__path__", "__spec__", "__version__")},
        __internal__=tf.__internal__,
        compat=tf.compat,
        contrib=old_modules.contrib,
        python=sys.modules["tensorflow.python"],
    )
    sys.modules["tensorflow"] = module
    # These serve `from tensorflow.train import ...` and the like.
    for name, value in vars(sys.modules["tensorflow._api.v2.compat.v1"]).items():
        if (
            isinstance(value, types.ModuleType)
            and name[0] != "_"
            and name not in ("compat", "keras")
        ):
            sys.modules[f"tensorflow.{name}"] = value
    if not keras_compat.KERAS_3:  # Else importing it would turn `tf.keras` into the v2 form.
        package = tf.compat.v1.keras.layers.__name__.rpartition(".")[0]
        sys.modules["tensorflow.keras"] = sys.modules[package]
    old_modules.provide("tensorflow.contrib", "contrib")
    if not compat.SHIPS_ESTIMATOR:
        sys.modules["tensorflow.estimator"] = tf.compat.v1.estimator
