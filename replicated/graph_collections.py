"""Keeps one tower's summaries, updates and losses out of the next tower's collections."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

_KEYS = tf.compat.v1.GraphKeys
# Each tower's tables and assets have to be set up, so these collections keep all their entries.
_SETUP_COLLECTIONS = (_KEYS.TABLE_INITIALIZERS, _KEYS.ASSET_FILEPATHS, _KEYS.SAVEABLE_OBJECTS)


@contextlib.contextmanager
def forgetting_entries(named_variables: set[str]) -> Iterator[None]:
    """Removes the tensors and ops that a tower adds to the graph's collections inside the block.

    The next tower adds its own, which would otherwise be counted twice. The exception is a
    variable's regularizer: `get_variable` adds it only in the tower that makes the variable.

    Args:
        named_variables: The names of the variables that `get_variable` has made. It is read after
            the block.
    """
    graph = tf.compat.v1.get_default_graph()
    lengths = {key: len(graph.get_collection(key)) for key in graph.get_all_collection_keys()}
    try:
        yield
    finally:
        for key in set(graph.get_all_collection_keys()).difference(_SETUP_COLLECTIONS):
            entries, start = graph.get_collection_ref(key), lengths.get(key, 0)
            entries[start:] = [each for each in entries[start:] if _is_kept(each, named_variables)]


def _is_kept(entry: object, named_variables: set[str]) -> bool:
    if not isinstance(entry, tf.Tensor | tf.Operation):
        return True
    # A regularizer is named `<name scopes>/<variable>/Regularizer/...`.
    scope, separator, _ = entry.name.rpartition("/Regularizer")
    if not separator:
        return False
    parts = scope.split("/")
    return any("/".join(parts[start:]) in named_variables for start in range(len(parts)))
