"""Keeps the copies of a mirrored variable out of a graph's collections, and so of its checkpoints.

A strategy means to list only the variable that holds the copies, but `tf.Variable` lists each of
them too, and as trainable it lists only them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import tensorflow as tf

from estimator_heads import compat, graphs
from estimator_heads.compat.patching import Function, patch
from estimator_heads.keras_graph import record as records

_KEYS = tf.compat.v1.GraphKeys


@contextlib.contextmanager
def scope_of(strategy: tf.distribute.Strategy) -> Iterator[None]:
    """The strategy's scope, in which each variable is listed once."""
    _patch_tensorflow()
    with strategy.scope(), tf.variable_creator_scope(_listed_once):
        yield


def _listed_once(create: Callable[..., tf.Variable], **options: object) -> tf.Variable:
    variable = create(**options)
    copies = {id(part) for part in graphs.parts(variable) if part is not variable}
    replaced = {*copies, id(variable)}
    with tf.init_scope():
        for key in (_KEYS.GLOBAL_VARIABLES, _KEYS.TRAINABLE_VARIABLES):
            listed = tf.compat.v1.get_collection_ref(key)
            if any(id(each) in copies for each in listed):
                listed[:] = [*(each for each in listed if id(each) not in replaced), variable]
    return variable


def _owner_by_name(original: Function, name: str) -> tf.Variable | None:
    """Wraps the search with which `tf.custom_gradient` finds the variables that it reads."""
    if records.in_a_model_fn() is not None:
        for variable in tf.compat.v1.global_variables():
            for part in graphs.parts(variable):
                if part is not variable and part.op.name == name:
                    return variable if variable.trainable else None
    return original(name)


@functools.cache
def _patch_tensorflow() -> None:
    patch(*compat.variable_by_name_function(), _owner_by_name)
