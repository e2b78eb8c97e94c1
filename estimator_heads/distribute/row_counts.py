"""Follows the number of a copy's rows through the sizes and shapes that are computed from it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

PICKS_SIZES = {"GatherV2", "Slice", "StridedSlice"}
_KEEPS_A_COUNT = {"AddV2", "Cast", "FloorDiv", "Identity", "Maximum", "Mul", "Reshape", "Sub"}


class Count(NamedTuple):
    """A size that grows with the rows, at this `index` of a shape. A scalar has it at 0."""

    index: int  # type: ignore[assignment]
    of_distinct_values: bool = False


def counts_of(op: tf.Operation, given: Mapping[int, Count]) -> dict[int, Count]:
    """The counts among an op's outputs, from those among its inputs, each by its place."""
    place, count = min(given.items())
    if op.type in _KEEPS_A_COUNT:
        return {0: count} if place == 0 or op.type != "Reshape" else {}
    if op.type == "Unpack":
        return {count.index: count._replace(index=0)}
    index = _index_in_the_result(op, place, count.index)
    return {} if index is None else {0: count._replace(index=index)}


def _index_in_the_result(op: tf.Operation, place: int, index: int) -> int | None:
    if op.type in ("Pack", "Prod"):
        return place
    if op.type == "ConcatV2":
        before = [each.shape.num_elements() for each in op.inputs[:place]]
        return None if None in before else int(sum(before) + index)
    length, bounds = op.inputs[0].shape.num_elements(), map(tf.get_static_value, op.inputs[1:])
    known = [np.ravel(each) for each in bounds if each is not None]
    if place != 0 or length is None or len(known) < len(op.inputs) - 1:
        return None
    kept: list[int] = []
    if op.type == "GatherV2":
        kept = list(known[0])
    elif op.type == "Slice":
        kept = list(range(length))[known[0][0] :][: None if known[1][0] < 0 else known[1][0]]
    elif op.type == "StridedSlice":
        start = None if op.get_attr("begin_mask") else known[0][0]
        stop = None if op.get_attr("end_mask") else known[1][0]
        is_one_entry = op.get_attr("shrink_axis_mask")
        kept = [known[0][0] % length] if is_one_entry else list(range(length))[start:stop]
    return kept.index(index) if index in kept else None
