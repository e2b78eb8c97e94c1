"""What the library needs of `tf.feature_column` beyond the functions that make columns."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf
from tensorflow.python.feature_column import feature_column, feature_column_v2

Column: TypeAlias = Any
"""What a function of `tf.feature_column` returns. The kinds share no public class."""

StateManager = tf.__internal__.feature_column.StateManager
TransformationCache = tf.__internal__.feature_column.FeatureTransformationCache
serialize = tf.__internal__.feature_column.serialize_feature_column
deserialize = tf.__internal__.feature_column.deserialize_feature_column


def is_a_column(value: object) -> bool:
    return hasattr(type(value), "_parse_example_spec")


def needs_the_v1_functions(column: Column) -> bool:
    """True of `tf.compat.v1`'s shared embeddings, which only `input_layer` can compute."""
    return not getattr(column, "_is_v2_column", False)


def is_categorical(column: Column) -> bool:
    return isinstance(column, feature_column_v2.CategoricalColumn)


def is_dense(column: Column) -> bool:
    return isinstance(column, feature_column_v2.DenseColumn)


def is_a_plain_embedding(column: Column) -> bool:
    """Whether this is an `embedding_column` of no sequence, whose table comes from nowhere else."""
    if type(column) is not feature_column_v2.EmbeddingColumn or column.ckpt_to_load_from:
        return False
    return not isinstance(column.categorical_column, feature_column_v2.SequenceCategoricalColumn)


def is_a_shared_embedding(column: Column) -> bool:
    return isinstance(column, feature_column_v2.SharedEmbeddingColumn)


class Embedding(NamedTuple):
    """What the three kinds of embedding column keep in different places.

    Attributes:
        shared_as: How the name of a shared table ends.
    """

    dimension: int
    trainable: bool
    shared_as: str | None


def embedding_of(column: Column) -> Embedding | None:
    """`None` unless the column is one of TensorFlow's own embeddings."""
    if type(column) is feature_column_v2.EmbeddingColumn:
        return Embedding(column.dimension, column.trainable, None)
    if type(column) is feature_column_v2.SharedEmbeddingColumn:
        creator = column.shared_embedding_column_creator
        return Embedding(creator.dimension, creator._trainable, creator._name)
    if type(column) is feature_column._SharedEmbeddingColumn:
        name = f"{v1_scope_of(column)}/embedding_weights"
        return Embedding(column.dimension, column.trainable, name)
    return None


def v1_scope_of(column: Column) -> str:
    return str(column._var_scope_name)


def reads_a_sequence(column: Column) -> bool:
    ids = getattr(column, "categorical_column", column)
    return isinstance(ids, feature_column_v2.SequenceCategoricalColumn)


def is_a_plain_identity(column: Column) -> bool:
    """Whether a categorical column's ids are its feature's values, as they are."""
    is_identity = type(column) is feature_column_v2.IdentityCategoricalColumn
    return is_identity and column.default_value is None


def parse_spec(columns: list[Column]) -> dict[str, object]:
    is_old = any(map(needs_the_v1_functions, columns))
    module = tf.compat.v1.feature_column if is_old else tf.feature_column
    return dict(module.make_parse_example_spec(columns))


def normalizers_of(column: Column) -> list[Callable[[tf.Tensor], tf.Tensor]]:
    """The `normalizer_fn` of a column, and those of the columns that it is made from."""
    parents = filter(is_a_column, column.parents)
    found = [
        getattr(column, "normalizer_fn", None),
        *(fn for p in parents for fn in normalizers_of(p)),
    ]
    return [function for function in found if function is not None]


def with_inner_tables(tables: Iterable[object]) -> list[object]:
    """A table with buckets for unknown words hides its vocabulary's file from an export."""
    return [each for table in tables for each in (table, getattr(table, "_table", None)) if each]
