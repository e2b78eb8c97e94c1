"""Watches the layers of a graph, for their writes and for what only they know of their weights."""

import functools
import types
from collections.abc import Sequence

import tensorflow as tf

from estimator_heads import graphs, validation
from estimator_heads.compat import graph_internals, keras_compat
from estimator_heads.compat.keras_compat import tf_variable
from estimator_heads.compat.patching import Function, patch_object
from estimator_heads.distribute import replicas
from estimator_heads.distribute.whole_batch import on_own_rows, whole_batch
from estimator_heads.keras_graph import record as records
from estimator_heads.keras_graph import spans
from estimator_heads.keras_graph.record import Activity, Record
from estimator_heads.type_aliases import Layer, Variable

_ACTIVITIES = {
    "build": Activity.SETUP,
    "set_weights": Activity.SETUP,
    "load_weights": Activity.SETUP,
    "load_own_variables": Activity.SETUP,
    "reset_state": Activity.RESET,
    "reset_states": Activity.RESET,
}


def watch_new_layer(original: Function, kind: type, /, *args: object, **kwargs: object) -> Layer:
    """Wraps `Layer.__new__`. Subclasses override these methods, so each object's are wrapped."""
    layer = original(kind, *args, **kwargs)
    if (record := records.current()) is not None and not keras_compat.is_keras(layer, "Metric"):
        record.layers[id(layer)] = layer
        watch_methods(layer)
        if hasattr(layer, "adapt"):
            patch_object(layer, "adapt", _adapt)
        if name := _method_that_may_branch(layer):
            patch_object(layer, name, _with_autograph)
    return layer


def shallow_copy(layer: Layer) -> Layer:
    """Keras 2's `Layer.__copy__`. The default would share the original's wrapped methods."""
    copy: Layer = type(layer).__new__(type(layer))  # type: ignore[call-overload]
    own = {name: each for name, each in vars(copy).items() if isinstance(each, types.MethodType)}
    vars(copy).update(vars(layer), **own)
    return copy


def record_loss(original: Function, /, *args: object, **kwargs: object) -> object:
    """Wraps `Loss.__call__`, so that a loss may compare values as it does eagerly."""
    return _record_as(Activity.CALL, original, *args, **kwargs)


def watch_methods(owner: object) -> None:
    """Has a layer, metric or optimizer record when it sets up or resets its state."""
    for name, activity in _ACTIVITIES.items():
        if hasattr(owner, name):
            patch_object(owner, name, functools.partial(_record_as, activity))


def _record_as(
    activity: Activity, original: Function, /, *args: object, **kwargs: object
) -> object:
    if (record := records.current()) is None:
        return original(*args, **kwargs)
    with spans.recording(record, activity):
        return original(*args, **kwargs)


def record_call(original: Function, layer: Layer, /, *args: object, **kwargs: object) -> object:
    """Wraps `Layer.__call__`."""
    if (record := records.current()) is None:
        return original(layer, *args, **kwargs)
    record.layers[id(layer)] = layer
    was_trainable = record.called_while_trainable.get(id(layer), False)
    record.called_while_trainable[id(layer)] = was_trainable or layer.trainable
    if not replicas.current().leads and getattr(layer, "stateful", False):
        validation.warn(
            f"The stateful layer {layer.name!r} keeps one state, which all towers start from and "
            "the first one writes. Run it on one device, or pass its state in the features."
        )
    with spans.recording(record, Activity.CALL, layer, [args, kwargs]):
        if replicas.current().normalizes_by_whole_batch and _is_batch_norm(layer):
            outputs = _normalize_by_whole_batch(original, layer, *args, **kwargs)
        else:
            outputs = original(layer, *args, **kwargs)
    if keras_compat.is_keras_3(layer):
        _share_constraints(layer)
    return outputs


def batch_norm_ops() -> set[tf.Operation]:
    """The ops that batch norm layers have built in the current graph."""
    record, graph = records.current(), tf.compat.v1.get_default_graph()
    calls = [] if record is None else record.spans.get(graph, [])
    found = [span for span in calls if _is_batch_norm(span.owner)]
    ops = graph.get_operations() if found else []
    return {op for span in found for op in ops[span.start : span.stop]}


def _is_batch_norm(layer: object) -> bool:
    names = ("BatchNormalization", "BatchNormalizationBase")
    return any(keras_compat.is_keras(layer, name) for name in names)


def _normalize_by_whole_batch(
    original: Function, layer: Layer, /, inputs: tf.Tensor, *args: object, **kwargs: object
) -> object:
    """Normalizes the rows of all towers, and gives this one its own back."""
    if not replicas.current().has_own_rows(inputs):
        return original(layer, inputs, *args, **kwargs)
    if (mask := kwargs.get("mask", keras_compat.mask_of(inputs))) is not None:
        kwargs["mask"] = whole_batch(mask)
    outputs = on_own_rows(lambda: original(layer, whole_batch(inputs), *args, **kwargs), inputs)
    return keras_compat.with_mask(outputs, mask)


def record_penalties(original: Function, layer: Layer) -> list[tf.Tensor]:
    """Wraps the property `Layer.losses`."""
    penalties = original(layer)
    if (record := records.current()) is not None:
        for each in keras_compat.layers_within(layer):
            record.penalties.setdefault(id(each), []).extend(graphs.ops_of(penalties))
    return penalties  # type: ignore[no-any-return]


def trainable_variables(chosen: Sequence[Variable] | None = None) -> list[Variable]:
    """The variables to train: those `chosen`, or else the graph's, less those of frozen layers.

    The graph's come as Keras 3's wrappers where they have one, which name the optimizer's slots.
    """
    if chosen is not None:
        return list(tf.nest.flatten(chosen))
    record = records.current()
    layers = [] if record is None else _built_layers(record)
    frozen = set() if record is None else set(map(id, frozen_variables(record)))
    # The first tower's wrappers win, since they have one device's names.
    weights = [weight for layer in layers[::-1] for weight in layer.trainable_weights]
    wrappers = {id(tf_variable(weight)): weight for weight in weights}
    return [
        wrappers.get(id(variable), variable)
        for variable in tf.compat.v1.trainable_variables()
        if variable.trainable and id(variable) not in frozen
    ]


def frozen_variables(record: Record) -> list[tf.Variable]:
    """The variables that layers say not to train. The graph may still list them as trainable."""
    layers = _built_layers(record)
    frozen = [weight for layer in layers for weight in layer.non_trainable_weights]
    for layer in record.layers.values():  # A model that is used through other methods is not built.
        frozen += [] if getattr(layer, "trainable", True) else keras_compat.own_weights(layer)
    # Keras 2 does not count the state of a stateful RNN among its weights.
    states = tf.nest.flatten([getattr(layer, "states", []) for layer in layers])
    return [tf_variable(each) for each in (*frozen, *states) if tf.is_tensor(each)]


def always_frozen_variables(record: Record) -> list[tf.Variable]:
    """Those of layers that were frozen in every call. A GAN freezes a layer between two steps."""
    layers = [record.layers[key] for key, was in record.called_while_trainable.items() if not was]
    return [tf_variable(weight) for layer in layers for weight in keras_compat.own_weights(layer)]


def layer_weights() -> set[tf.Operation]:
    """The ops of the layers' weights, trainable or not."""
    record = records.current()
    layers = [] if record is None else _built_layers(record)
    return set(graphs.ops_of([tf_variable(each) for layer in layers for each in layer.weights]))


def layer_state() -> set[tf.Operation]:
    """The ops of the layers' weights and seeds, which a forward pass may write on its way."""
    if (record := records.current()) is None:
        return set()
    others = [tf_variable(each) for each in (*frozen_variables(record), *record.seed_states)]
    return layer_weights() | set(graphs.ops_of(others))


def warn_of_dropped_penalties(owner: str) -> None:
    """Warns if a layer has a regularizer or calls `add_loss`, and the program never uses that."""
    if (record := records.current()) is None:
        return
    followers = {id(span.owner) for span in record.all_spans() if not span.leads}
    dropped = [
        layer.name
        for layer in _built_layers(record)
        if id(layer) in record.called_while_trainable
        and id(layer) not in followers
        and keras_compat.has_own_penalties(layer)
        and not any(op.outputs[0].consumers() for op in record.penalties.get(id(layer), ()))
    ]
    if dropped:
        validation.warn(
            f"{owner}: the regularization penalties of the layers {dropped} are not in the loss. "
            "To train on them, pass regularization_losses=model.losses, or each layer's losses."
        )


def _built_layers(record: Record) -> list[Layer]:
    return [layer for layer in record.layers.values() if getattr(layer, "built", False)]


def _share_constraints(layer: Layer) -> None:
    """Keras 3 keeps a constraint on its wrapper, which an optimizer may not be given."""
    for weight in keras_compat.own_weights(layer):
        if weight.constraint is not None and tf_variable(weight) is not None:
            for part in graphs.parts(tf_variable(weight)):
                graph_internals.set_constraint(part, weight.constraint)


def _method_that_may_branch(layer: Layer) -> str | None:
    """A method that may say `if tensor:`, and that Keras does not rewrite for a graph by itself."""
    if keras_compat.is_keras_3(layer):
        return None if type(layer).call.__module__.startswith("keras.") else "call"
    return "normalize_weights" if keras_compat.is_keras(layer, "SpectralNormalization") else None


def _with_autograph(original: types.MethodType, /, *args: object, **kwargs: object) -> object:
    return keras_compat.with_autograph(original)(*args, **kwargs)


def _adapt(original: Function, data: object, /, *args: object, **kwargs: object) -> object:
    """Keras learns statistics and vocabularies by running ops, which a graph cannot do yet."""
    layer = original.__self__  # type: ignore[attr-defined]
    is_one_batch = hasattr(data, "shape")
    computes_moments = keras_compat.is_keras_3(layer) and keras_compat.is_keras(
        layer, "Normalization"
    )
    if records.in_a_model_fn() is None or (computes_moments and is_one_batch):
        return original(data, *args, **kwargs)
    raise ValueError(
        f"{type(layer).__name__}.adapt cannot run in a model_fn, got {type(data).__name__} data. "
        "Adapt a layer before training, and give its mean and variance, vocabulary or bin "
        "boundaries to the constructor of the one in the model_fn."
    )
