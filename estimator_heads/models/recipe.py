"""Makes a Keras model anew in any graph, with what its config leaves out."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy.typing as npt
import tensorflow as tf

from estimator_heads.compat import keras_compat
from estimator_heads.models.dense_features import DenseFeatures
from estimator_heads.type_aliases import Layer

_MAKER = "estimator_heads_maker"


class Recipe:
    """A model's config, the values of its weights, and the layers that no config can describe.

    Attributes:
        custom_objects: The program's own, and the classes of all the model's layers.
    """

    def __init__(
        self, owner: str, model: tf.keras.Model, custom_objects: Mapping[str, object]
    ) -> None:
        layers = keras_compat.layers_within(model)
        own = [type(layer) for layer in layers if not keras_compat.is_built_in(type(layer))]
        self.custom_objects = {kind.__name__: kind for kind in own} | dict(custom_objects)
        self._kind = type(model)
        self._values = keras_compat.values_of(model, _variables(model))
        refusal = ValueError(
            f"{owner}: keras_model must be sequential or functional, got the subclassed model "
            f"{type(model).__name__}. Make it in a model_fn of your own, and end that with a head."
        )
        is_subclassed = not any(
            keras_compat.is_keras(model, k) for k in ("Functional", "Sequential")
        )
        if is_subclassed and self._values:  # Its weights would not be there to receive them.
            raise refusal
        try:
            self._config = self._config_of(model)
            if is_subclassed:
                self.new_model()
        except (NotImplementedError, TypeError) as error:
            raise (refusal if is_subclassed else error) from error

    def new_model(self) -> tf.keras.Model:
        with tf.keras.utils.custom_object_scope(self.custom_objects):
            model = self._kind.from_config(copy.deepcopy(self._config))
        if isinstance(model, tf.keras.Sequential) and not model.built:
            # Keras 3 would build it for the first batch's size, and then refuse that.
            shape = self._config["layers"][0]["config"].get("batch_shape")
            if shape is not None:
                model.build(tuple(shape))
        return model

    def first_values(self, model: tf.keras.Model) -> tuple[list[tf.Variable], list[npt.ArrayLike]]:
        """The variables of a `new_model`, and the values that they had in the original."""
        return list(map(keras_compat.tf_variable, _variables(model))), self._values

    def _config_of(self, model: tf.keras.Model) -> dict[str, Any]:
        with contextlib.ExitStack() as stack:
            for layer in keras_compat.layers_within(model):
                if make := _maker_of(layer):
                    name = f"{_MAKER}_{len(self.custom_objects)}"
                    self.custom_objects[name] = _Maker(make)
                    vars(layer)["get_config"] = {"name": layer.name, _MAKER: name}.copy
                    stack.callback(vars(layer).pop, "get_config")
            config: dict[str, Any] = model.get_config()
        _point_at_makers(config)
        return config


@dataclasses.dataclass(frozen=True)
class _Maker:
    """Stands for a layer's class while Keras reads a config."""

    make: Callable[[], Layer]

    def from_config(self, config: object) -> Layer:
        return self.make()


def _maker_of(layer: Layer) -> Callable[[], Layer] | None:
    """A config loses the globals of a function, and the vocabulary that a layer has learnt."""
    general = {"name": layer.name, "trainable": layer.trainable, "dtype": layer.dtype_policy}
    if isinstance(layer, DenseFeatures):
        return functools.partial(DenseFeatures, layer.feature_columns, **general)
    if type(layer).__name__ == "Lambda":
        return functools.partial(layer.__class__, **keras_compat.lambda_arguments(layer), **general)
    return _lookup_maker(layer) if _has_a_vocabulary(layer) else None


def _lookup_maker(layer: Layer) -> Callable[[], Layer]:
    config, size = layer.get_config(), layer.vocabulary_size()
    config.pop("vocabulary_size", None)
    if config["vocabulary"] is None:
        config["vocabulary"] = layer.get_vocabulary(include_special_tokens=False)
        config |= keras_compat.learnt_idf_weights(layer)
    kind = type(layer)
    return lambda: keras_compat.with_vocabulary_size(kind.from_config(copy.copy(config)), size)


def _has_a_vocabulary(layer: Layer) -> bool:
    return any(keras_compat.is_keras(layer, name) for name in ("IndexLookup", "TextVectorization"))


def _point_at_makers(value: object) -> None:
    """Gives each layer's entry in a config the name of its maker, if it has one, as its class."""
    if isinstance(value, dict):
        if isinstance(config := value.get("config"), dict) and _MAKER in config:
            value.update(class_name=config[_MAKER], registered_name=config[_MAKER], module=None)
        value = list(value.values())
    for part in value if isinstance(value, list | tuple) else ():
        _point_at_makers(part)


def _variables(model: tf.keras.Model) -> list[tf.Variable]:
    """The model's weights, but for those in which Keras 2 keeps what a layer has learnt."""
    learners = [
        layer
        for layer in keras_compat.layers_within(model)
        if _has_a_vocabulary(layer) or keras_compat.is_keras(layer, "Discretization")
    ]
    learnt = {id(weight) for layer in learners for weight in layer.weights}
    return [weight for weight in keras_compat.weights_so_far(model) if id(weight) not in learnt]
