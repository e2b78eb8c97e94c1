"""`EstimatorSpec`: a subclass of the real one on 2.15, and the same named tuple after it."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import tensorflow as tf

from estimator_heads import compat
from estimator_heads.export.outputs import ExportOutput, PredictOutput
from estimator_heads.export.signatures import with_default
from estimator_heads.specs.metric_ops import as_pairs
from estimator_heads.specs.modes import ModeKeys, check_mode
from estimator_heads.type_aliases import Hook

Hooks: TypeAlias = Iterable[Hook] | None

PredictionTensors: TypeAlias = tf.Tensor | Mapping[Any, tf.Tensor]
"""One tensor `[batch, ...]`, or a dict of them. A `MultiHead`'s keys may be tuples."""

_Fields = collections.namedtuple(
    "_Fields",
    "mode predictions loss train_op eval_metric_ops export_outputs training_chief_hooks "
    "training_hooks scaffold evaluation_hooks prediction_hooks",
)
_Spec = compat.estimator_class("EstimatorSpec", _Fields)


class EstimatorSpec(_Spec):  # type: ignore[misc, valid-type]
    """The ops that a `model_fn` hands to an Estimator.

    TRAIN needs a scalar `loss` and a `train_op`, EVAL a `loss`, and PREDICT `predictions`: a
    tensor or a dict of them. `eval_metric_ops` takes `(value, update_op)` pairs, Keras metrics and
    the objects of `head.metrics()`, and holds them as pairs. `export_outputs` defaults to the
    predictions.

    Example:
        `EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss, global_step))`
    """

    def __new__(
        cls,
        mode: str,
        predictions: Any = None,
        loss: Any = None,
        train_op: Any = None,
        eval_metric_ops: Mapping[str, Any] | None = None,
        export_outputs: Mapping[str, ExportOutput] | None = None,
        training_chief_hooks: Hooks = None,
        training_hooks: Hooks = None,
        scaffold: tf.compat.v1.train.Scaffold | None = None,
        evaluation_hooks: Hooks = None,
        prediction_hooks: Hooks = None,
    ) -> "EstimatorSpec":
        _check_required(mode, predictions=predictions, loss=loss, train_op=train_op)
        predictions = _read_predictions(predictions)
        if train_op is not None and not (
            isinstance(train_op, tf.Operation) or tf.is_tensor(train_op)
        ):
            raise TypeError(f"EstimatorSpec: train_op must be an op or tensor, got {train_op!r}.")
        if export_outputs is None and mode == ModeKeys.PREDICT:
            export_outputs = {"serving_default": PredictOutput(predictions)}
        if scaffold is not None and not isinstance(scaffold, tf.compat.v1.train.Scaffold):
            raise TypeError(f"EstimatorSpec: scaffold must be a Scaffold, got {scaffold!r}.")
        fields = _Fields(
            mode,
            predictions,
            _read_loss(loss),
            train_op,
            as_pairs(eval_metric_ops),
            None if export_outputs is None else with_default(export_outputs),
            read_hooks(training_chief_hooks),
            read_hooks(training_hooks),
            scaffold or tf.compat.v1.train.Scaffold(),
            read_hooks(evaluation_hooks),
            read_hooks(prediction_hooks),
        )
        for name in ("predictions", "loss", "train_op", "eval_metric_ops"):
            _check_graph(name, getattr(fields, name))
        return tuple.__new__(cls, fields)

    def _replace(self, **changes: Any) -> "EstimatorSpec":
        """A checked copy with some fields changed."""
        if changes.get("mode", self.mode) != self.mode:
            raise ValueError(f"EstimatorSpec: mode stays {self.mode!r}, got {changes['mode']!r}.")
        return EstimatorSpec(**self._asdict() | changes)


def read_hooks(hooks: Hooks) -> tuple[tf.compat.v1.train.SessionRunHook, ...]:
    if not isinstance(hooks, Iterable | None):
        raise TypeError(f"hooks must be a list of SessionRunHook objects, got {hooks!r}.")
    hooks = tuple(hooks or ())
    for hook in hooks:
        if not isinstance(hook, tf.compat.v1.train.SessionRunHook):
            raise TypeError(f"Hooks must be SessionRunHook objects, got {hook!r}.")
    return hooks


def _check_required(mode: str, **given: Any) -> None:
    check_mode("EstimatorSpec", mode)
    required = {
        ModeKeys.TRAIN: ("loss", "train_op"),
        ModeKeys.EVAL: ("loss",),
        ModeKeys.PREDICT: ("predictions",),
    }
    for name in required[mode]:
        if given[name] is None:
            raise ValueError(f"EstimatorSpec: mode {mode!r} needs {name}, got None.")


def _read_predictions(predictions: Any) -> Any:
    if predictions is None:
        return {}
    named = predictions if isinstance(predictions, Mapping) else {None: predictions}
    for key, tensor in named.items():
        if not tf.is_tensor(tensor):
            name = "predictions" if key is None else f"predictions[{key!r}]"
            raise TypeError(f"EstimatorSpec: {name} must be a tensor, got {tensor!r}.")
    return dict(predictions) if isinstance(predictions, Mapping) else predictions


def _read_loss(loss: Any) -> tf.Tensor | None:
    if loss is None:
        return None
    if not tf.is_tensor(loss):
        raise TypeError(f"EstimatorSpec: loss must be a tensor, got {loss!r}.")
    if loss.shape.num_elements() not in (None, 1):
        raise ValueError(f"EstimatorSpec: loss must be one number, got shape {loss.shape}.")
    return loss if loss.shape.rank == 0 else tf.reshape(loss, [])


def _check_graph(name: str, value: Any) -> None:
    # Not `tf.nest`, which sorts a dict's keys: a MultiHead's may mix tuples and strings.
    parts = tf.nest.flatten(list(value.values()) if isinstance(value, Mapping) else value)
    for part in parts:
        symbolic = isinstance(part, tf.Operation) or tf.is_symbolic_tensor(part)
        if symbolic and part.graph is not tf.compat.v1.get_default_graph():
            raise ValueError(
                f"EstimatorSpec: {name} holds {part.name!r} of another graph. Each call of a "
                "model_fn gets a new graph, so build layers and tensors inside it."
            )
