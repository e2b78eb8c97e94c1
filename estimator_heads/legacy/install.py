"""`install()`: this library under the names that `tf.estimator` had."""

import importlib
import sys
import types
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from estimator_heads import compat, export, tpu
from estimator_heads.runner import early_stopping, numpy_inputs
from estimator_heads.runner.input_position import CheckpointInputPipelineHook

_OUR_NAMES = """
    BestExporter BinaryClassHead Estimator EstimatorSpec EvalSpec Exporter FinalExporter Head
    LatestExporter LogisticRegressionHead ModeKeys MultiClassHead MultiHead MultiLabelHead
    PoissonRegressionHead RegressionHead RunConfig TrainSpec WarmStartSettings add_metrics
    train_and_evaluate
"""
_V1_TRAIN_NAMES = """
    CheckpointSaverHook CheckpointSaverListener FeedFnHook FinalOpsHook GlobalStepWaiterHook
    LoggingTensorHook NanLossDuringTrainingError NanTensorHook ProfilerHook SecondOrStepTimer
    SessionRunArgs SessionRunContext SessionRunHook SessionRunValues StepCounterHook StopAtStepHook
    SummarySaverHook VocabInfo
"""
# What to use for a name that is missing, by how the name starts. The first match wins.
_ADVICE = {
    ("DNN", "Linear", "Baseline", "BoostedTrees", "dnn_", "linear_", "call_logit"): (
        "There are no canned models: write a model_fn that builds the logits, and return "
        "create_estimator_spec of a BinaryClassHead, MultiClassHead or RegressionHead."
    ),
    ("classifier_parse", "regressor_parse"): (
        "Use tf.feature_column.make_parse_example_spec, and add the label's FixedLenFeature."
    ),
    ("pandas_input_fn",): "Use numpy_input_fn(dict(frame), labels, ...).",
    ("InMemoryEvaluatorHook",): "Use train_and_evaluate with EvalSpec(throttle_secs=0).",
    ("",): "TensorFlow 2.15 has the whole of tf.estimator; docs/migration.md lists what is here.",
}


def install() -> None:
    """Provides `tf.estimator` and `tf.compat.v1.estimator`, unless TensorFlow has its own.

    It also puts `CheckpointInputPipelineHook` back in `tf.data.experimental`.
    Call it before the code that uses those names. Calling it again changes nothing.

    Example:
        ```
        import estimator_heads as eh; eh.install()
        estimator = tf.estimator.Estimator(model_fn)
        ```
    """
    if compat.HAS_ESTIMATOR or isinstance(sys.modules.get("tensorflow.estimator"), _AdvisingModule):
        return
    submodules = {
        "export": _members(export, export.__all__),
        "experimental": _members(early_stopping, early_stopping.__all__),
        "inputs": _members(numpy_inputs, ["numpy_input_fn"]),
        "tpu": _members(tpu, tpu.__all__),
    }
    members = _members(sys.modules["estimator_heads"], _OUR_NAMES.split())
    members |= _members(tf.compat.v1.train, _V1_TRAIN_NAMES.split())
    for name, contents in submodules.items():
        members[name] = _AdvisingModule(f"tensorflow.estimator.{name}", contents)
    estimator = _AdvisingModule("tensorflow.estimator", members)
    # `import tensorflow.compat.v1` can make another module than the attribute `tf.compat.v1`.
    parents = [tf, tf.compat.v1, tf.compat.v2]
    for path in ("tensorflow", "tensorflow.compat.v1", "tensorflow.compat.v2"):
        parents.append(importlib.import_module(path))
        sys.modules[f"{path}.estimator"] = estimator
        sys.modules.update({f"{path}.estimator.{name}": members[name] for name in submodules})
    for parent in parents:
        parent.estimator = estimator
        parent.data.experimental.CheckpointInputPipelineHook = CheckpointInputPipelineHook
    sys.meta_path.append(_MissingNames())


def _members(module: types.ModuleType, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


def _missing_name_message(name: str) -> str:
    advice = next(text for prefixes, text in _ADVICE.items() if name.startswith(prefixes))
    return f"The tf.estimator of estimator_heads has no {name}. {advice}"


class _AdvisingModule(types.ModuleType):
    """A module that answers a missing name with advice on what to use instead."""

    def __init__(self, name: str, members: dict[str, Any]) -> None:
        super().__init__(name)
        vars(self).update(members, __all__=list(members), __path__=[])

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(_missing_name_message(name))


class _MissingNames:
    """An import finder that gives `from tensorflow.estimator import X` the same advice.

    That statement discards the module's `AttributeError`, and goes on to look for a submodule `X`.
    """

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> None:
        parent, _, name = fullname.rpartition(".")
        if isinstance(sys.modules.get(parent), _AdvisingModule):
            raise ImportError(_missing_name_message(name))
