"""`model_to_estimator`: an Estimator that trains a compiled Keras model as `fit` would."""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from estimator_heads import graphs, keras_graph, validation
from estimator_heads.compat import keras_compat, keras_trainer
from estimator_heads.export.outputs import ExportOutput, PredictOutput
from estimator_heads.heads.core.train_op import Training, train_op
from estimator_heads.models import compile_arguments
from estimator_heads.models.recipe import Recipe
from estimator_heads.runner import sessions
from estimator_heads.runner.estimator import Estimator
from estimator_heads.runner.run_config import RunConfig
from estimator_heads.runner.warm_start import WarmStartSettings
from estimator_heads.specs.estimator_spec import EstimatorSpec
from estimator_heads.specs.modes import ModeKeys
from estimator_heads.type_aliases import Features, KerasMetric, Labels, Path

_OWNER = "model_to_estimator"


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

    The model's own `compute_loss` and `compute_metrics` give the results, as in `fit`.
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
        Recipe(_OWNER, keras_model, custom_objects or {}),
        keras_compat.compile_arguments(keras_model),
        metric_names_map or {},
        export_outputs or {},
    )
    config, start = sessions.completed_config(config or RunConfig(), model_dir), None
    if keras_model.built:
        path = os.path.join(config.model_dir, "keras", "keras_model.ckpt")
        start = _save_first_weights(model_fn.recipe, path)
    return Estimator(model_fn, config=config, warm_start_from=start)


def _save_first_weights(recipe: Recipe, path: str) -> WarmStartSettings:
    with tf.Graph().as_default(), keras_graph.building_a_model(ModeKeys.PREDICT):
        variables, values = recipe.first_values(recipe.new_model())
        feed = dict(zip(map(graphs.initial_value, variables), values, strict=True))
        tf.io.gfile.makedirs(os.path.dirname(path))
        with tf.compat.v1.Session() as session:
            session.run([variable.initializer for variable in variables], feed)
            saver = tf.compat.v1.train.Saver(variables, allow_empty=True)
            saver.save(session, path, write_meta_graph=False)
    return WarmStartSettings(path, [re.escape(variable.name) for variable in variables])


@dataclasses.dataclass(frozen=True)
class _KerasModel:
    """A `model_fn` that makes the model anew in each graph, and compiles it as it was."""

    recipe: Recipe
    compiled: Mapping[str, Any]
    metric_names: Mapping[str, str]
    output_kinds: Mapping[str, Any]

    def __call__(self, features: Features, labels: Labels, mode: str) -> EstimatorSpec:
        weights = None
        if isinstance(features, Mapping) and set(features) == {"features", "sample_weights"}:
            features, weights = features["features"], features["sample_weights"]
        model = self.recipe.new_model()
        keras_compat.forget_symbolic_penalties(model)
        inputs, training = _inputs_of(model, features), mode == ModeKeys.TRAIN
        outputs = model(inputs, training=training)
        named = _by_name(model, outputs)
        if mode == ModeKeys.PREDICT:
            signatures = {name: kind(named[name]) for name, kind in self.output_kinds.items()}
            default = {"serving_default": PredictOutput(named)}
            return EstimatorSpec(mode, named, export_outputs=default | signatures)
        labels = _like(outputs, list(named), "labels", labels)
        if weights is not None:
            weights = _like(outputs, list(named), "sample_weights", weights)
            weights = tf.nest.map_structure(_with_an_axis_for_columns, weights)
        with tf.keras.utils.custom_object_scope(self.recipe.custom_objects):
            keras_trainer.compile_in_a_graph(
                model, compile_arguments.for_this_graph(self.compiled, outputs, list(named))
            )
            batch = inputs, labels, outputs, weights
            loss = tf.reduce_mean(keras_trainer.loss_of(model, *batch, training=training))
            if mode == ModeKeys.EVAL:
                metrics = keras_trainer.updated_metrics(model, *batch)
                pairs = _flat_pairs(metrics)
                renamed = {self.metric_names.get(key, key): pair for key, pair in pairs.items()}
                return EstimatorSpec(mode, named, loss, eval_metric_ops=renamed)
        optimizer = self.compiled["optimizer"]
        optimizer = tf.keras.optimizers.get(optimizer) if isinstance(optimizer, str) else optimizer
        step = train_op(_OWNER, loss, Training(optimizer, None, None, None), [])
        return EstimatorSpec(mode, named, loss, step)


def _flat_pairs(metrics: Mapping[str, KerasMetric]) -> dict[str, tuple[object, tf.Operation]]:
    """As in `evaluate`, a metric whose result is a dict reports each entry under its own key."""
    return {
        key: (value, update)
        for name, (result, update) in keras_graph.evaluation_pairs(metrics).items()
        for key, value in (result if isinstance(result, dict) else {name: result}).items()
    }


def _by_name(model: tf.keras.Model, outputs: object) -> dict[str, tf.Tensor]:
    if isinstance(outputs, Mapping) and not any(map(tf.nest.is_nested, outputs.values())):
        return dict(outputs)
    names = getattr(model, "output_names", None) or [model.layers[-1].name]
    return dict(zip(names, tf.nest.flatten(outputs), strict=True))


def _like(outputs: object, names: list[str], argument: str, given: Labels) -> Labels:
    """Labels or weights in the nesting of the outputs, from one for all, or from a dict by name."""
    if not tf.nest.is_nested(given):
        return tf.nest.map_structure(lambda _: given, outputs)
    if not isinstance(given, Mapping) or (isinstance(outputs, Mapping) and list(outputs) != names):
        return given
    for key in given:
        validation.choice(_OWNER, f"the keys of {argument}", key, names)
    if isinstance(outputs, Mapping):
        return {name: given.get(name) for name in names}
    return tf.nest.pack_sequence_as(outputs, [given.get(name) for name in names])


def _with_an_axis_for_columns(weights: tf.Tensor | None) -> tf.Tensor | None:
    """Keras 3 would pair the weights of rows with the columns of a loss that keeps its columns."""
    return weights[:, None] if weights is not None and weights.shape.rank == 1 else weights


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
