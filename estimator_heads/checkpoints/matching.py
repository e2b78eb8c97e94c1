"""Matches a model's variables with what a checkpoint holds, and says briefly where they differ."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf
from tensorflow.core.protobuf import trackable_object_graph_pb2

from estimator_heads.checkpoints import integrity

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
"""The key that only a checkpoint of `tf.train.Checkpoint` has."""

_MOST_LINES = 12


class Entry(NamedTuple):
    """What is known of a tensor without reading it."""

    shape: tf.TensorShape
    dtype: tf.DType

    def fits(self, other: "Entry") -> bool:
        return bool(self.shape.is_compatible_with(other.shape) and self.dtype == other.dtype)

    def __str__(self) -> str:
        shape = self.shape.as_list() if self.shape.rank is not None else "of any shape"
        return f"{self.dtype.name} {shape}"


class MismatchError(ValueError):
    """A checkpoint does not fit the model. Its subclasses are also TensorFlow's errors for that."""


class MissingVariablesError(tf.errors.NotFoundError, MismatchError):  # type: ignore[misc]
    """The checkpoint lacks some of the model's variables."""


class ReshapedVariablesError(tf.errors.InvalidArgumentError, MismatchError):  # type: ignore[misc]
    """The checkpoint has other shapes or types than the model."""


def entries_of(checkpoint: str) -> dict[str, Entry]:
    index = integrity.reader(checkpoint)
    shapes, dtypes = index.get_variable_to_shape_map(), index.get_variable_to_dtype_map()
    return {name: Entry(tf.TensorShape(shape), dtypes[name]) for name, shape in shapes.items()}


def keys_of_list(checkpoint: str, name: str) -> dict[int, str]:
    """Where a `tf.train.Checkpoint` has stored each variable of one of its lists, by place."""
    graph = _object_graph(checkpoint)
    lists = [child.node_id for child in graph.nodes[0].children if child.local_name == name]
    return {
        int(child.local_name): attribute.checkpoint_key
        for node in lists
        for child in graph.nodes[node].children
        for attribute in graph.nodes[child.node_id].attributes
    }


def keys_by_name(checkpoint: str) -> dict[str, str]:
    """Where a `tf.train.Checkpoint` has stored each variable whose name is its own."""
    stored = [each for node in _object_graph(checkpoint).nodes for each in node.attributes]
    counts = collections.Counter(each.full_name for each in stored)
    return {each.full_name: each.checkpoint_key for each in stored if counts[each.full_name] == 1}


def find_renamed(
    missing: set[str],
    unclaimed: set[str],
    former_names: Mapping[str, Sequence[str]],
    pair_by_number: bool = True,
) -> dict[str, str]:
    """The stored name of each `missing` variable that a pattern of its `former_names` settles.

    With `pair_by_number`, variables that share a pattern, such as the counters of two optimizers,
    are paired with as many stored names in the order of their numbers.
    """
    found, left = dict[str, str](), set(unclaimed)
    for rank in range(max(map(len, former_names.values()), default=0)):
        sharing = collections.defaultdict(list)
        for name in missing - found.keys():
            if rank < len(patterns := former_names.get(name, ())):
                sharing[patterns[rank]].append(name)
        for pattern, names in sorted(sharing.items()):
            keys = list(filter(re.compile(pattern).fullmatch, left))
            if len(keys) == len(names) and (pair_by_number or len(keys) == 1):
                found |= zip(_by_number(names), _by_number(keys), strict=True)
                left -= set(keys)
    return found


def check_fit(
    checkpoint: str, wanted: Mapping[str, Entry], stored: Mapping[str, Entry], remedy: str
) -> None:
    """Raises a `MismatchError` that lists the variables which are missing or differ."""
    if not (lines := misfits(wanted, stored)):
        return
    heading = f"The checkpoint {checkpoint} does not fit the model:"
    message = "\n  ".join([heading, *_shortened(lines)])
    error = ReshapedVariablesError if wanted.keys() <= stored.keys() else MissingVariablesError
    raise error(None, None, f"{message}\n{remedy}")


def misfits(wanted: Mapping[str, Entry], stored: Mapping[str, Entry]) -> list[str]:
    """A line for each variable that differs, and then for each that is missing."""
    reshaped = [
        f"{name} is {stored[name]} there, and {entry} in the model"
        for name, entry in wanted.items()
        if name in stored and not entry.fits(stored[name])
    ]
    return reshaped + [f"{name} is missing" for name in wanted if name not in stored]


def brief_list(names: list[str]) -> str:
    return ", ".join(_shortened(names))


def _shortened(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_LINES
    return lines if more <= 0 else [*lines[:_MOST_LINES], f"and {more} more"]


def _object_graph(checkpoint: str) -> trackable_object_graph_pb2.TrackableObjectGraph:
    graph = trackable_object_graph_pb2.TrackableObjectGraph()
    graph.ParseFromString(integrity.reader(checkpoint).get_tensor(OBJECT_GRAPH))
    return graph


def _by_number(names: Iterable[str]) -> list[str]:
    """Sorts `a`, `a_1` and `a_10` as they were made, whichever part of a path is numbered."""
    return sorted(names, key=lambda name: (sum(map(int, re.findall(r"_(\d+)\b", name))), name))
