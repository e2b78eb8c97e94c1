"""Every two options of retrieval, on every route, beside a loss written out eagerly."""

import numpy as np
import pytest
import tensorflow as tf
from allpairspy import AllPairs

import estimator_heads as eh
from tests import graphs
from tests.graphs import assert_close, v1
from tests.tpu import programs

RNG = np.random.default_rng(0)
START = np.float32(RNG.normal(size=(12, 3)))
FEATURES = {
    "query": np.float32(RNG.normal(size=(8, 3))),
    "id": np.int64([0, 1, 2, 1, 4, 5, 6, 7]),
    "mined": RNG.integers(12, size=(8, 2)),
    "weight": np.float32([1, 2, 1, 1, 0, 1, 0.5, 1]),
}
CHANCES, SAMPLE = np.float32(RNG.uniform(0.05, 0.3, 12)), np.int64([1, 9, 10])
FACTORS = [
    ["one", "towers", "mirrored", "session", "jax"],
    ["sampled", "by_row", "flattened"],
    [None, 3, 99],
    [False, True],
]


def negative_ids(kind, features):
    mined = features["mined"]
    return {"sampled": SAMPLE, "by_row": mined, "flattened": tf.reshape(mined, [-1])}[kind]


def after_a_step(kind, hardest, corrected):
    table, weights = tf.Variable(START), FEATURES["weight"]
    others = np.ravel(
        FEATURES["mined"][weights > 0] if kind == "by_row" else negative_ids(kind, FEATURES)
    )
    pool = np.concatenate([FEATURES["id"][weights > 0], others])
    with tf.GradientTape() as tape:
        scores = tf.matmul(FEATURES["query"], table, transpose_b=True) - corrected * np.log(CHANCES)
        loss = 0.0
        for row, own, weight in zip(scores, FEATURES["id"], weights, strict=True):
            wrong = tf.sort(tf.gather(row, pool[pool != own]), direction="DESCENDING")[:hardest]
            loss += weight * (tf.reduce_logsumexp([row[own], *wrong]) - row[own]) / 8
    return START - tf.convert_to_tensor(tape.gradient(loss, table)).numpy()


@pytest.mark.parametrize(
    ("route", "kind", "hardest", "corrected"),
    [pytest.param(*row, marks=[pytest.mark.jax] * (row[0] == "jax")) for row in AllPairs(FACTORS)],
)
@pytest.mark.sweep
def test_a_step_and_the_recall_after_it(route, kind, hardest, corrected, tmp_path):
    is_sharded = route in ("session", "jax")

    def model_fn(features, labels, mode, params):
        table, ids = v1.get_variable("table", initializer=START), negative_ids(kind, features)
        logits = {"query": features["query"], "candidate": tf.gather(table, labels)}
        logits |= {"negatives": tf.gather(table, ids), "negative_ids": ids}
        logits |= {"negative_probabilities": tf.gather(CHANCES, ids)} if corrected else {}
        head = eh.RetrievalHead(
            3,
            sampling_probability_column="p" if corrected else None,
            hard_negatives=hardest,
            weight_column="weight",
            extra_metrics=[eh.metrics.CorpusRecall(lambda: table * 1, None, 4)],
        )
        create = head.create_tpu_estimator_spec if is_sharded else head.create_estimator_spec
        features = features | {"p": tf.gather(CHANCES, labels)}
        return create(features, mode, logits, labels, v1.train.GradientDescentOptimizer(1.0))

    def input_fn(mode, params):
        rows = tf.data.Dataset.from_tensor_slices((FEATURES, FEATURES["id"]))
        return rows.batch(4 if (route, mode) == ("mirrored", "train") else 8, drop_remainder=True)

    if is_sharded:
        estimator = programs.estimator(model_fn, tmp_path, engine=route)
    else:
        towers = eh.replicate_model_fn(model_fn, devices=graphs.cpus(3))
        strategy = graphs.mirrored() if route == "mirrored" else None
        config = eh.RunConfig(train_distribute=strategy)
        estimator = eh.Estimator(towers if route == "towers" else model_fn, tmp_path, config)
    results = estimator.train(input_fn, steps=1).evaluate(input_fn, steps=1)
    table = after_a_step(kind, hardest, corrected)
    assert_close(estimator.get_variable_value("table"), table)
    scores = FEATURES["query"] @ table.T
    ranks = np.sum(scores >= scores[range(8), FEATURES["id"]][:, None], 1)
    assert_close(results["corpus_recall@4"], np.average(ranks <= 4, weights=FEATURES["weight"]))
