"""`model_to_estimator`: an Estimator that trains a compiled Keras model as `fit` would."""

import copy
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from estimator_heads import graphs, keras_graph, validation
from estimator_heads.compat import keras_compat
from estimator_heads.export.outputs import ExportOutput, PredictOutput
from estimator_heads.heads.core.train_op import Training, train_op
from estimator_heads.runner import sessions
from estimator_heads.runner.estimator import Estimator
from estimator_heads.runner.run_config import RunConfig
from estimator_heads.runner.warm_start import WarmStartSettings
from estimator_heads.specs.estimator_spec import EstimatorSpec
from estimator_heads.specs.modes import ModeKeys
from estimator_heads.type_aliases import Features, KerasMetric, Labels, Path

_ByOutput = Mapping[str, tf.Tensor]
_OWNER = "model_to_estimator"
_SHORT_NAMES = {
    "acc": "Accuracy",
    "accuracy": "Accuracy",
    "ce": "Crossentropy",
    "crossentropy": "Crossentropy",
}


def model_to_estimator(
    keras_model: tf.keras.Model | None = None,
    keras_model_path: Path | None = None,
    custom_objects: Mapping[str, object] | None = None,
    model_dir: Path | None = None,
    config: RunConfig | None = None,
    checkpoint_format: str = "checkpoint",
    metric_names_map: Mapping[str, str] | None = None,
    export_outputs: Mapping[str, type[ExportOutput]] | None = None,
) -> Estimator:
    """Makes an Estimator of a Keras model, its losses, metrics and optimizer, and its weights.

    Features and labels are one tensor each, or dicts by the names of its inputs and outputs. To
    weight the rows, give `{"features": ..., "sample_weights": ...}` as the features.

    Args:
        keras_model: Compiled, and sequential or functional.
        keras_model_path: A file to load the model from, in its place.
        custom_objects: The program's own layers and activations, by name.
        model_dir: As for an `Estimator`. The model's weights go to `keras/` within it.
        config: A `RunConfig`.
        checkpoint_format: Has no effect: the checkpoints are those of any Estimator.
        metric_names_map: New keys for the metrics, by their usual ones.
        export_outputs: For outputs by name, the class of their signature.

    Returns:
        An Estimator whose predictions are a dict by the names of the model's outputs.

    Example:
        `model_to_estimator(model, model_dir="runs/first").train(input_fn, steps=100)`
    """
    if (keras_model is None) == (keras_model_path is None):
        raise ValueError(f"{_OWNER} needs one of keras_model and keras_model_path.")
    if keras_model_path is not None:
        keras_model = tf.keras.models.load_model(os.fsdecode(keras_model_path), custom_objects)
    assert keras_model is not None
    if getattr(keras_model, "optimizer", None) is None:
        raise ValueError(f"{_OWNER}: keras_model must be compiled, got one with no optimizer.")
    model_fn = _KerasModel(
        type(keras_model),
        keras_model.get_config(),
        keras_compat.compile_arguments(keras_model),
        dict(custom_objects or {}),
        metric_names_map or {},
        export_outputs or {},
    )
    config, start = sessions.completed_config(config or RunConfig(), model_dir), None
    if keras_model.built:
        path = os.path.join(config.model_dir, "keras", "keras_model.ckpt")
        start = model_fn.save_first_weights(keras_model.get_weights(), path)
    return Estimator(model_fn, config=config, warm_start_from=start)


@dataclasses.dataclass(frozen=True)
class _KerasModel:
    """A `model_fn` that makes the model anew in each graph, from its configs."""

    kind: type[tf.keras.Model]
    config: Mapping[str, Any]
    compiled: Mapping[str, Any]
    custom_objects: dict[str, object]
    metric_names: Mapping[str, str]
    output_kinds: Mapping[str, Any]

    def __call__(self, features: Features, labels: Labels, mode: str) -> EstimatorSpec:
        row_weights = None
        if isinstance(features, Mapping) and set(features) == {"features", "sample_weights"}:
            features, row_weights = features["features"], features["sample_weights"]
        model = self._new_model()
        outputs = model(inputs := _inputs_of(model, features), training=mode == ModeKeys.TRAIN)
        if not isinstance(outputs, Mapping):
            names = getattr(model, "output_names", None) or [model.layers[-1].name]
            outputs = dict(zip(names, tf.nest.flatten(outputs), strict=True))
        if mode == ModeKeys.PREDICT:
            signatures = {name: kind(outputs[name]) for name, kind in self.output_kinds.items()}
            default = {"serving_default": PredictOutput(outputs)}
            return EstimatorSpec(mode, outputs, export_outputs=default | signatures)
        given = _by_output("labels", labels, list(outputs))
        targets = {name: _aligned(label, outputs[name]) for name, label in given.items()}
        weights = _by_output("sample_weights", row_weights, list(outputs))
        with tf.keras.utils.custom_object_scope(self.custom_objects):
            penalties = map(tf.reduce_sum, _penalties(model, inputs))
            loss = tf.add_n([*self._losses(targets, outputs, weights), *penalties])
            if mode == ModeKeys.EVAL:
                metrics = self._metrics(targets, outputs, weights)
                return EstimatorSpec(mode, outputs, loss, eval_metric_ops=metrics)
        optimizer = self.compiled["optimizer"]
        optimizer = tf.keras.optimizers.get(optimizer) if isinstance(optimizer, str) else optimizer
        step = train_op(_OWNER, loss, Training(optimizer, None, None, None), [])
        return EstimatorSpec(mode, outputs, loss, step)

    def save_first_weights(self, values: Sequence[object], path: str) -> WarmStartSettings:
        with tf.Graph().as_default(), keras_graph.building_a_model(ModeKeys.PREDICT):
            variables = [keras_compat.tf_variable(weight) for weight in self._new_model().weights]
            feed = dict(zip(map(graphs.initial_value, variables), values, strict=True))
            tf.io.gfile.makedirs(os.path.dirname(path))
            with tf.compat.v1.Session() as session:
                session.run([variable.initializer for variable in variables], feed)
                tf.compat.v1.train.Saver(variables).save(session, path, write_meta_graph=False)
        return WarmStartSettings(path, [re.escape(variable.name) for variable in variables])

    def _new_model(self) -> tf.keras.Model:
        with tf.keras.utils.custom_object_scope(self.custom_objects):
            model = self.kind.from_config(copy.deepcopy(self.config))
        if isinstance(model, tf.keras.Sequential) and not model.built:
            # Keras 3 would build it for the first batch's size, and then refuse that.
            shape = self.config["layers"][0]["config"].get("batch_shape")
            if shape is not None:
                model.build(tuple(shape))
        return model

    def _losses(
        self, targets: _ByOutput, outputs: _ByOutput, weights: _ByOutput
    ) -> list[tf.Tensor]:
        losses = _by_output("loss", self.compiled["loss"], list(outputs))
        factors = _by_output("loss_weights", self.compiled["loss_weights"] or 1.0, list(outputs))
        return [
            factors.get(name, 1.0) * _loss(loss, targets[name], outputs[name], weights.get(name))
            for name, loss in losses.items()
            if loss is not None
        ]

    def _metrics(
        self, targets: _ByOutput, outputs: _ByOutput, weights: _ByOutput
    ) -> dict[str, KerasMetric]:
        found = {}
        for argument, used_weights in (("metrics", {}), ("weighted_metrics", weights)):
            for name, entry in _metrics_by_output(self.compiled[argument], list(outputs)):
                metric = _new_metric(entry, targets[name], outputs[name])
                metric.update_state(targets[name], outputs[name], used_weights.get(name))
                key = entry if isinstance(entry, str) else metric.name
                prefix = "" if len(outputs) == 1 else f"{name}_"
                is_taken = prefix + key in found
                found[f"{prefix}weighted_{key}" if is_taken else prefix + key] = metric
        return {self.metric_names.get(key, key): metric for key, metric in found.items()}


def _loss(
    entry: object, labels: tf.Tensor, output: tf.Tensor, weights: tf.Tensor | None
) -> tf.Tensor:
    """One output's loss. A loss object reduces by itself, and a function's values are averaged."""
    loss = tf.keras.losses.get(entry)
    if isinstance(loss, tf.keras.losses.Loss):
        return tf.reduce_mean(loss(labels, output, weights))
    values = loss(labels, output)
    if weights is None:
        return tf.reduce_mean(values)
    # The weights' axes are the first of the values', with or without a last axis of 1.
    shape = tf.concat([tf.shape(weights), tf.ones([tf.rank(values)], tf.int32)], 0)
    weights = tf.reshape(tf.cast(weights, values.dtype), shape[: tf.rank(values)])
    return tf.reduce_mean(values * weights)


def _metrics_by_output(given: Any, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Each output's name with each of its metrics."""
    given = list(given) if isinstance(given, tuple) else given or []
    is_for_all = isinstance(given, list) and not any(isinstance(each, list) for each in given)
    by_output = dict.fromkeys(names, given) if is_for_all else _by_output("metrics", given, names)
    for name, entries in by_output.items():
        yield from ((name, each) for each in (entries if isinstance(entries, list) else [entries]))


def _penalties(model: tf.keras.Model, inputs: object) -> list[tf.Tensor]:
    """In a graph, Keras 2's `losses` also has those that it built on its own placeholders."""
    if not hasattr(model, "get_losses_for"):
        return list(model.losses)
    return [*model.get_losses_for(None), *model.get_losses_for(inputs)]


def _inputs_of(model: tf.keras.Model, features: Features) -> object:
    if not isinstance(features, Mapping):
        return features
    if isinstance(model, tf.keras.Sequential):
        reads_a_dict = type(model.layers[0]).__name__ == "DenseFeatures" or len(features) > 1
        return features if reads_a_dict else next(iter(features.values()))
    if not getattr(model, "inputs", None):
        return features
    if isinstance(getattr(model, "input", None), Mapping):
        return {
            name: features[validation.choice(_OWNER, "an input", name, features)]
            for name in model.input
        }
    names = getattr(model, "input_names", None) or [each.name for each in model.inputs]
    found = [features[validation.choice(_OWNER, "an input", name, features)] for name in names]
    return found if len(found) > 1 else found[0]


def _by_output(argument: str, given: Any, names: Sequence[str]) -> dict[str, Any]:
    """A dict by output, from one, from a list in their order, or from a value for all."""
    if isinstance(given, Mapping):
        return {
            validation.choice(_OWNER, f"the keys of {argument}", key, names): given[key]
            for key in given
        }
    if isinstance(given, list | tuple):
        return dict(
            zip(names, validation.sequence(_OWNER, argument, given, len(names)), strict=True)
        )
    return dict.fromkeys(names, given)


def _aligned(labels: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    """Labels `[batch]` would otherwise broadcast against an output `[batch, 1]`."""
    # Half precision would round class ids into each other.
    labels = tf.cast(labels, tf.float32 if output.dtype.size < 4 else output.dtype)
    needs_an_axis = output.shape[-1] == 1 and labels.shape.rank == output.shape.rank - 1
    return labels[..., None] if needs_an_axis else labels


def _new_metric(entry: Any, labels: tf.Tensor, output: tf.Tensor) -> KerasMetric:
    """A metric for one output in this graph. As in `compile`, shapes settle a short name."""
    metrics = tf.keras.metrics
    if entry in _SHORT_NAMES:
        is_sparse = labels.shape.rank < output.shape.rank or labels.shape[-1] == 1
        kind = "SparseCategorical" if is_sparse else "Categorical"
        kind = "Binary" if output.shape[-1] == 1 else kind
        return getattr(metrics, kind + _SHORT_NAMES[entry])()
    if isinstance(entry, metrics.Metric):
        return type(entry).from_config(entry.get_config())
    found = metrics.get(entry) if isinstance(entry, str) else entry
    is_an_object = isinstance(found, metrics.Metric)
    return found if is_an_object else metrics.MeanMetricWrapper(found, name=found.__name__)
