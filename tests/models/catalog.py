"""Canned models over every kind of column, and a way to run them on any stack.

python -m tests.models.catalog <directory> <name>...
"""

import json
import sys
import types

import numpy as np
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.models import v1_forms

v1, fc = tf.compat.v1, tf.feature_column
OURS = {"v2": eh, "v1": types.SimpleNamespace(**vars(v1_forms))}
WORDS = ["a", "b", "c"]


def batch():
    rng = np.random.default_rng(0)
    tags = tf.SparseTensor([[0, 0], [0, 1], [2, 0], [3, 0], [3, 1]], list("abzcc"), [6, 2])
    features = {
        "x": np.float32(rng.normal(size=(6, 2))),
        "id": np.array([0, 3, -1, 3, 1, 4]),
        "ids": np.array([[0, 1], [2, 2], [-1, -1], [4, -1], [1, 3], [0, 9]]),
        "word": np.array([["a"], ["c"], [""], ["z"], ["a"], ["b"]]),
        "tags": tags,
        "tag_weights": tags.with_values([1.0, 2.0, 3.0, -1.0, 0.5]),
        "weight": np.float32([[1], [2], [0.5], [1], [3], [1]]),
    }
    return features, np.array([[0], [1], [1], [0], [1], [1]])


def input_fn():
    return tf.data.Dataset.from_tensors(batch()).repeat()


def categorical():
    tags = fc.categorical_column_with_vocabulary_list("tags", WORDS)
    buckets = fc.bucketized_column(fc.numeric_column("x", (2,)), [-0.5, 0.5])
    return [
        fc.categorical_column_with_identity("id", 5),
        fc.categorical_column_with_identity("ids", 5, default_value=0),
        fc.categorical_column_with_hash_bucket("word", 7),
        fc.weighted_categorical_column(tags, "tag_weights"),
        tags,
        fc.crossed_column([buckets, "word"], 11),
        buckets,
    ]


def wide():
    return [*categorical(), fc.numeric_column("x", (2,), normalizer_fn=lambda x: x / 2)]


def deep():
    one, several, word, weighted, tags, crossed, buckets = categorical()
    return [
        fc.embedding_column(one, 2, max_norm=0.5),
        fc.embedding_column(several, 2, "sqrtn"),
        fc.embedding_column(weighted, 2),
        fc.embedding_column(crossed, 2, trainable=False),
        fc.indicator_column(tags),
        fc.indicator_column(word),
        fc.numeric_column("x", (2,)),
        buckets,
    ]


def few():
    return [fc.embedding_column(categorical()[0], 2), fc.numeric_column("x", (2,))]


def shared(make):
    with tf.Graph().as_default():
        return make(categorical()[:2], 2)


def halves(name):
    return lambda form: {name: v1.fixed_size_partitioner(2)} if form == "v1" else {}


# By name: the class, and its arguments for a form.
MODELS = {
    "dnn": (
        "DNNClassifier",
        lambda form: {
            "hidden_units": [3],
            "feature_columns": deep(),
            "batch_norm": True,
            "weight_column": "weight",
        },
    ),
    "linear": (
        "LinearClassifier",
        lambda form: {"feature_columns": wide(), "n_classes": 4, **halves("partitioner")(form)},
    ),
    "mean": (
        "LinearRegressor",
        lambda form: {"feature_columns": wide()[:5], "sparse_combiner": "mean", "optimizer": "SGD"},
    ),
    "combined": (
        "DNNLinearCombinedRegressor",
        lambda form: {
            "linear_feature_columns": wide()[:2],
            "dnn_feature_columns": few(),
            "dnn_hidden_units": [3],
            **halves("input_layer_partitioner")(form),
        },
    ),
    "baseline": ("BaselineClassifier", lambda form: {"n_classes": 3}),
    "adam": (
        "DNNRegressor",
        lambda form: {
            "hidden_units": [2],
            "feature_columns": few(),
            "optimizer": "Adam",
            "activation_fn": tf.tanh,
        },
    ),
    "rmsprop": (
        "DNNRegressor",
        lambda form: {
            "hidden_units": [],
            "feature_columns": shared(
                fc.shared_embeddings if form == "v2" else v1.feature_column.shared_embedding_columns
            ),
            "optimizer": "RMSProp",
        },
    ),
}
NAMES = [f"{form}-{model}" for form in ("v2", "v1") for model in MODELS]


def estimator_of(libraries, name, directory, **more):
    form, model = name.split("-")
    kind, arguments = MODELS[model]
    return getattr(libraries[form], kind)(model_dir=str(directory), **arguments(form), **more)


def partitioned(directory):
    """Wide and deep, with each table in two slices."""
    return estimator_of(OURS, "v1-combined", directory)


if __name__ == "__main__":
    estimators = {name: estimator_of(OURS, name, f"{sys.argv[1]}/{name}") for name in sys.argv[2:]}
    results = {
        name: each.train(input_fn, max_steps=4).evaluate(input_fn, 1)["loss"]
        for name, each in estimators.items()
    }
    print(json.dumps(results, default=float))
