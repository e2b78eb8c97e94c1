"""`CorpusRecall`, beside ranks from NumPy."""

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests import graphs
from tests.graphs import assert_close, v1
from tests.metrics.test_slices import measured

RNG = np.random.default_rng(0)
CORPUS = np.float32(RNG.normal(size=(5000, 4)))
ANSWERS = RNG.integers(5000, size=60)
QUERIES = np.float32(CORPUS[ANSWERS] + 0.3 * RNG.normal(size=(60, 4)))
TOP_K = [50, 300]


def recalls(corpus=CORPUS, rows=slice(None), ending=""):
    scores = np.float64(QUERIES[rows]) @ corpus.T
    ranks = np.sum(scores >= np.take_along_axis(scores, ANSWERS[rows, None], 1), 1)
    return {f"corpus_recall@{k}{ending}": np.mean(ranks <= k) for k in TOP_K}


def head_for(embeddings, ids=None, **options):
    metric = eh.metrics.CorpusRecall(embeddings, ids, TOP_K)
    return eh.RetrievalHead(4, extra_metrics=[metric], **options)


@pytest.mark.parametrize("size", [7, 60])
@pytest.mark.parametrize("ids", [None, RNG.permutation(5000) * 2**40, np.arange(5000).astype(str)])
def test_it_is_exact_in_each_slice_for_any_batch_size(size, ids):
    head = head_for(CORPUS, ids, slices={"odd": [1]})
    metrics, labels = head.metrics(), ANSWERS if ids is None else ids[ANSWERS]
    for rows in (slice(start, start + size) for start in range(0, 60, size)):
        logits = QUERIES[rows], CORPUS[ANSWERS[rows]]
        head.update_metrics(metrics, {"odd": ANSWERS[rows] % 2}, logits, labels[rows])
    expected = recalls() | recalls(rows=ANSWERS % 2 == 1, ending="/odd=1")
    assert 0.1 < expected["corpus_recall@50"] < expected["corpus_recall@300"] < 1
    assert_close({key: metrics[key].result() for key in expected}, expected)


@pytest.mark.parametrize(
    ("corpus", "answer", "expected"),
    [
        (np.full((5000, 4), 0.1), 3, [0, 0]),
        (np.zeros((300, 4)), 3, [0, 1]),
        (CORPUS[:9], 9, [0, 0]),
        (np.vstack([CORPUS, [[np.nan] * 4]]), 3, [np.nan] * 2),
    ],
)
def test_ties_and_absent_answers_count_against_the_model(corpus, answer, expected):
    results = measured(head_for(corpus), ({}, (QUERIES, QUERIES), np.full(60, answer)))
    np.testing.assert_array_equal([results[f"corpus_recall@{k}"] for k in TOP_K], expected)


@pytest.mark.parametrize("width", [16, 64, 768])
def test_a_collapsed_tower_recalls_nothing(width):
    rng = np.random.default_rng(1)
    corpus = np.float32(np.repeat(rng.normal(size=(1, width)), 3000, 0))
    queries = np.float32(corpus[:200] + 0.3 * rng.normal(size=(200, width)))
    head = eh.RetrievalHead(width, extra_metrics=[eh.metrics.CorpusRecall(corpus, None, 2999)])
    assert measured(head, ({}, (queries, corpus[:200]), np.arange(200)))["corpus_recall@2999"] == 0


def test_an_eager_loop_sees_the_functions_latest_array():
    latest = []
    head = head_for(lambda: latest[-1])
    for corpus in (CORPUS, -CORPUS):
        latest.append(corpus)
        results = measured(head, ({}, (QUERIES, QUERIES), ANSWERS))
        assert_close({key: results[key] for key in recalls()}, recalls(corpus))


def counting(calls, table):
    def embeddings():
        with tf.control_dependencies(
            [tf.numpy_function(lambda: calls.append(1) or 0, [], tf.int64)]
        ):
            return tf.identity(table())

    return embeddings


@pytest.mark.tf_keras
@pytest.mark.parametrize("route", ["one", "mirrored"])
def test_keras_computes_the_candidates_once_for_each_evaluation(route):
    with (graphs.mirrored() if route == "mirrored" else tf.distribute.get_strategy()).scope():
        items, calls = tf.keras.layers.Embedding(5000, 4), []
        given = {"query": tf.keras.Input([4], name="query"), "id": tf.keras.Input([], name="id")}
        body = tf.keras.Model(
            given, tf.keras.layers.Concatenate()([given["query"], items(given["id"])])
        )
        model = eh.training.HeadModel(
            body, head_for(counting(calls, lambda: items(tf.range(5000))))
        )
        model.compile(tf.keras.optimizers.SGD(50.0))
    batch = {"query": QUERIES, "id": ANSWERS}, ANSWERS
    for _ in range(2):
        model.fit(*batch, verbose=0)
        results = model.evaluate(*batch, batch_size=10, verbose=0, return_dict=True)
        expected = recalls(items.get_weights()[0])
        assert_close({key: results[key] for key in expected}, expected)
    assert len(calls) == 2 * (2 if route == "mirrored" else 1)


@pytest.mark.parametrize("towers", [1, 2])
def test_so_does_an_estimator(towers, tmp_path):
    calls = []

    def model_fn(features, labels, mode):
        table = v1.get_variable("table", initializer=CORPUS)
        head, logits = (
            head_for(counting(calls, lambda: table)),
            (features, tf.gather(table, labels)),
        )
        return head.create_estimator_spec({}, mode, logits, labels, v1.train.AdagradOptimizer(9))

    def input_fn():
        return tf.data.Dataset.from_tensor_slices((QUERIES, ANSWERS)).batch(10)

    estimator = graphs.estimator(
        eh.replicate_model_fn(model_fn, devices=graphs.cpus(towers)), tmp_path
    )
    results = estimator.train(input_fn).evaluate(input_fn)
    expected = recalls(estimator.get_variable_value("table"))
    assert_close({key: results[key] for key in expected}, expected)
    assert 1 <= len(calls) <= towers


@pytest.mark.parametrize(
    ("embeddings", "ids", "labels", "message"),
    [
        (CORPUS[:, :3], None, ANSWERS, r"embeddings must be \[candidates, 4\], got \(5000, 3\)"),
        (lambda: CORPUS, [1, 2], ANSWERS, r"embeddings must be \[2, 4\]"),
        (CORPUS[:2], ["a", "a"], ANSWERS, "ids must be distinct"),
        (CORPUS, None, ANSWERS.astype(str), "ids must be strings, as the labels are"),
        (CORPUS[:2], ["1", "2"], ANSWERS, "labels must be strings, as CorpusRecall's ids are"),
        (CORPUS, None, None, "labels must be ids"),
    ],
)
def test_bad_input_is_named(embeddings, ids, labels, message):
    with pytest.raises(ValueError, match=message):
        measured(head_for(embeddings, ids), ({}, (QUERIES, QUERIES), labels))


@pytest.mark.slow
def test_the_example_learns_and_exports_each_tower(tmp_path):
    from examples import two_towers

    assert two_towers.main(tmp_path)["corpus_recall@100"] > 0.6
    (export,) = (tmp_path / "item").iterdir()
    predictor = eh.contrib.predictor.from_saved_model(export)
    assert predictor({"item": [3]})["candidate_embedding"].shape == (1, 16)
