"""Class names and class ids, in both directions. All of this runs on the host."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_heads import compat, placement, validation
from estimator_heads.heads.core.aliases import Words
from estimator_heads.heads.core.checks import Checks
from estimator_heads.lookup import Lookup

# TFLite's builtins and ONNX have no `as_string`, so ids are looked up while that table is small.
_MOST_IDS_TO_SPELL_OUT = 100_000


class Vocabulary:
    """The names of `size` classes; without `words`, their ids as text."""

    def __init__(self, owner: str, words: Words | None, size: int) -> None:
        self.size = size
        self.words = validation.words(owner, "label_vocabulary", words, size) or None

    @functools.cached_property
    def _encoded(self) -> np.ndarray[Any, Any]:
        words = self.words or map(str, range(self.size))
        return np.array([word.encode(errors="surrogateescape") for word in words], object)

    @functools.cached_property
    def _lookup(self) -> Lookup:
        return Lookup(self._encoded)

    def ids(self, labels: tf.Tensor, masked: tf.Tensor | None, checks: Checks) -> tf.Tensor:
        """int64 ids of strings of any shape. Where `masked` is true, any string will do."""
        if self.words is None:
            raise checks.error("labels must be numbers without a label_vocabulary, got strings")
        if compat.in_xla():
            raise checks.error(
                "XLA and TPUs have no strings, so labels must be ids. "
                "Call head.encode_labels(labels) in the input pipeline"
            )
        with placement.on_the_host():
            ids = tf.reshape(self._lookup.nearest(labels), tf.shape(labels))
            ids = tf.ensure_shape(ids, labels.shape)
            known = tf.equal(self.names(ids), labels)
        checks.require(known, labels, "labels must be in the label_vocabulary", masked)
        with checks.after_assertions():
            return tf.where(known, ids, tf.zeros_like(ids))

    def id_of(self, owner: str, argument: str, entry: int | str | bytes) -> int:
        """The id of a class that one of a head's arguments names, by id or by word."""
        if not isinstance(entry, str | bytes):
            return validation.count(owner, argument, entry, 0, self.size - 1)
        (word,) = validation.words(owner, argument, [entry])
        if self.words is None or word not in self.words:
            raise ValueError(f"{owner}: {argument} must be in the label_vocabulary, got {word!r}.")
        return self.words.index(word)

    def names(self, ids: tf.Tensor) -> tf.Tensor:
        """Strings shaped like `ids`."""
        is_huge = self.words is None and self.size > _MOST_IDS_TO_SPELL_OUT
        return tf.as_string(ids) if is_huge else tf.gather(self._encoded, ids)

    def all_names(self, like: tf.Tensor) -> tf.Tensor:
        """`[batch, size]` strings, for the batch of `like`."""
        return for_each_row(tf.constant(self._encoded), like)


def for_each_row(vector: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Repeats a vector for each row of the batch of `like`."""
    tiled = tf.tile(vector[None], [tf.shape(like)[0], 1])
    tiled.set_shape(like.shape[:1].with_rank(1) + vector.shape)
    return tiled
