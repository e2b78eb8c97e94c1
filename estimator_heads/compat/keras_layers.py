"""What the Keras layers of a v1 graph know, and their `tf.Variable`s do not.

A frozen layer's variables are still in the graph's trainable collection, and the layer may be gone
by the time that a head is called. So importing this has each v1 graph remember its layers. Nothing
is recorded in eager programs.
"""

import functools
from typing import Any

import tensorflow as tf

from estimator_heads.compat.keras_compat import tf_variable

_LAYERS = ("estimator_heads", "Keras layers")  # Only collections named by strings are exported.


def trainable_variables() -> list[Any]:
    """The graph's, less those of frozen layers. Keras 3's come wrapped, with their constraints."""
    layers = [layer for layer in _layers() if getattr(layer, "built", False)]
    frozen = {id(tf_variable(v)) for layer in layers for v in layer.non_trainable_weights}
    # The first tower's wrappers win, since they have one device's names.
    wrapped = {id(tf_variable(v)): v for layer in layers[::-1] for v in layer.trainable_weights}
    return [
        wrapped[id(variable)] if _is_keras_3_weight(wrapped.get(id(variable))) else variable
        for variable in tf.compat.v1.trainable_variables()
        if variable.trainable and id(variable) not in frozen
    ]


def _is_keras_3_weight(variable: Any) -> bool:
    return tf_variable(variable) is not variable


def _layers() -> list[Any]:
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        graph = graph.outer_graph
    return graph.get_collection_ref(_LAYERS)  # type: ignore[no-any-return]


def _remember_layers(base: type) -> None:
    make: Any = base.__new__

    @functools.wraps(make)
    def make_and_remember(cls: type, *args: Any, **kwargs: Any) -> Any:
        layer = make(cls, *args, **kwargs)
        if not tf.compat.v1.executing_eagerly_outside_functions():
            _layers().append(layer)
        return layer

    base.__new__ = staticmethod(make_and_remember)  # type: ignore[assignment, method-assign]


_remember_layers(tf.keras.layers.Layer)
