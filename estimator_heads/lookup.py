"""Finds values among constants by binary search. Unlike a table, it has no state to initialize."""

import dataclasses
import functools
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from estimator_heads import compat
from estimator_heads.type_aliases import TensorLike

_Integers: TypeAlias = npt.NDArray[np.int64]


@dataclasses.dataclass(eq=False)
class Lookup:
    """The positions of distinct entries, which are int64 or objects of type `bytes`.

    Strings are compared by a 63-bit hash.
    """

    entries: npt.NDArray[Any]

    @functools.cached_property
    def _sorted(self) -> tuple[_Integers, _Integers]:
        """The entries' keys in order, and the position that goes with each."""
        with compat.eager_mode():
            keys = as_keys(self.entries).numpy()
        order = np.argsort(keys)
        return keys[order], order

    def positions(self, values: tf.Tensor) -> tf.Tensor:
        """int64 `[size of values]`. A value that is no entry gets the number of entries."""
        (keys, order), wanted = self._sorted, tf.reshape(as_keys(values), [-1])
        places = tf.searchsorted(keys[:-1], wanted, out_type=tf.int64)
        is_found = tf.equal(tf.gather(keys, places), wanted)
        return tf.where(is_found, tf.gather(order, places), len(order))


def as_keys(values: TensorLike) -> tf.Tensor:
    """int64 that are equal where the strings or integers are."""
    values = tf.convert_to_tensor(values)
    if values.dtype == tf.string:
        return tf.strings.to_hash_bucket_fast(values, 2**63 - 1)
    return tf.cast(values, tf.int64)
