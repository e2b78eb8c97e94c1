"""Keeps one tower's summaries, updates and losses out of the next tower's collections."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

_KEYS = tf.compat.v1.GraphKeys
_SET_UP = (_KEYS.TABLE_INITIALIZERS, _KEYS.ASSET_FILEPATHS, _KEYS.SAVEABLE_OBJECTS)


@contextlib.contextmanager
def forgetting_entries(named_variables: set[str]) -> Iterator[None]:
    """Removes the tensors and ops that the block collects, except those that it alone can add."""
    graph = tf.compat.v1.get_default_graph()
    lengths = {key: len(graph.get_collection(key)) for key in graph.get_all_collection_keys()}
    yield

    def stays(entry: Any) -> bool:
        if not isinstance(entry, tf.Tensor | tf.Operation):
            return True
        # `get_variable` adds a variable's regularizer only when it makes the variable.
        owner, found, _ = entry.name.rpartition("/Regularizer")
        parts = owner.split("/")
        return bool(found) and any(
            "/".join(parts[i:]) in named_variables for i in range(len(parts))
        )

    for key in set(graph.get_all_collection_keys()).difference(_SET_UP):
        entries, start = graph.get_collection_ref(key), lengths.get(key, 0)
        entries[start:] = filter(stays, entries[start:])
