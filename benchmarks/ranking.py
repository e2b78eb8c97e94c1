"""What recommenders need: very many classes, slices and the AUC within groups."""

import numpy as np
import pandas as pd
import tensorflow as tf

import estimator_heads as eh
from benchmarks import data
from benchmarks.race import FLOOR, OURS, Race, once, repeating

v1 = tf.compat.v1
CLASSES, WIDTH, ROWS, SAMPLES = 1_000_000, 32, 128, 1024


def _training(loss_fn):
    """Times SGD on a table of classes, and answers with the exact loss before the first step."""
    rng = np.random.default_rng(0)
    with tf.Graph().as_default():
        start = tf.random.stateless_normal([CLASSES, WIDTH], [0, 0], stddev=0.1)
        table = v1.get_variable("table", initializer=start)
        inputs = v1.get_variable("inputs", initializer=rng.standard_normal((ROWS, WIDTH), "f"))
        labels = tf.constant(rng.integers(CLASSES, size=(ROWS, 1)))
        exact, trained = (loss_fn(table, inputs, labels, mode) for mode in ("eval", "train"))
        step, session = v1.train.GradientDescentOptimizer(0.01).minimize(trained), v1.Session()
        session.run(v1.global_variables_initializer())
    exact_loss = session.run(exact)
    return repeating(lambda: session.run(step), lambda: {"loss": exact_loss})


def sampled_softmax():
    def ours(table, inputs, labels, mode):
        return eh.SampledSoftmaxHead(table, n_samples=SAMPLES).loss(labels, inputs, mode=mode)

    def full(table, inputs, labels, mode):
        logits = tf.matmul(inputs, table, transpose_b=True)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels[:, 0], logits))

    def unchecked(table, inputs, labels, mode):
        if mode == "eval":
            return full(table, inputs, labels, mode)
        drawn = tf.random.uniform([SAMPLES], maxval=CLASSES, dtype=tf.int64)
        right = tf.reduce_sum(inputs * tf.gather(table, labels[:, 0]), 1, keepdims=True)
        wrong = tf.matmul(inputs, tf.gather(table, drawn), transpose_b=True)
        logits = tf.concat([right, wrong + np.log(CLASSES / SAMPLES)], 1)
        return -tf.reduce_mean(tf.nn.log_softmax(logits)[:, 0])

    losses = {OURS: ours, "full softmax": full, FLOOR: unchecked}
    contenders = {who: _training(loss_fn) for who, loss_fn in losses.items()}
    yield Race("Sampled softmax step, a million classes", 20, contenders, rounds=5)


def _updating(head, features, logits, labels):
    metrics = head.metrics()

    @tf.function
    def update(*batch):
        head.update_metrics(metrics, *batch)

    batch = tf.nest.map_structure(tf.constant, (features, logits, labels))
    keys = ("auc", "accuracy", "average_loss")
    return repeating(lambda: update(*batch), lambda: {k: metrics[k].result() for k in keys})


def slices():
    cities = [f"city {index}" for index in range(20)]
    for rows in (1024, 16_384):
        weights, logits, labels = data.binary(rows)
        features = {"w": weights, "city": np.random.default_rng(0).choice(cities, rows)}
        heads = {
            OURS: eh.BinaryClassHead("w", slices={"city": cities}),
            "no slices": eh.BinaryClassHead("w"),
        }
        contenders = {who: _updating(head, features, logits, labels) for who, head in heads.items()}
        yield Race(f"Binary update with 20 slices, {rows:,} rows", 0.5, contenders)


def intervals():
    for rows, unit in ((1024, True), (16_384, True), (16_384, "user")):
        weights, logits, labels = data.binary(rows)
        features = {"w": weights, "user": np.arange(rows) // 8}
        heads = {OURS: eh.BinaryClassHead("w", intervals=unit), "none": eh.BinaryClassHead("w")}
        contenders = {who: _updating(head, features, logits, labels) for who, head in heads.items()}
        yield Race(f"Binary update with `intervals={unit!r}`, {rows:,} rows", 0.5, contenders)


def corpus_recall(candidates=1_000_000, rows=256):
    rng = np.random.default_rng(0)
    corpus = tf.constant(rng.standard_normal((candidates, 64), np.float32))
    ids = rng.integers(candidates, size=rows)
    queries = tf.gather(corpus, ids) + 1.5 * rng.standard_normal((rows, 64), np.float32)
    head = eh.RetrievalHead(64, extra_metrics=[eh.metrics.CorpusRecall(corpus, None, 100)])
    metrics, logits = head.metrics(), {"query": queries, "candidate": tf.gather(corpus, ids)}

    @tf.function
    def products():
        corner = tf.zeros([])
        for start in tf.range(0, candidates, 4096):
            corner += tf.matmul(queries, corpus[start : start + 4096], transpose_b=True)[0, 0]
        return corner

    def in_numpy():
        table = corpus.numpy()
        scores = (table @ query for query in queries.numpy())
        ranks = [np.sum(each >= each[own]) for each, own in zip(scores, ids, strict=True)]
        return {"recall": np.mean(np.array(ranks) <= 100)}

    contenders = {
        OURS: repeating(
            lambda: head.update_metrics(metrics, {}, logits, ids),
            lambda: {"recall": metrics["corpus_recall@100"].result()},
        ),
        "the products alone": repeating(products, in_numpy),
    }
    yield Race("Recall of 256 queries among a million candidates", 1 / 1.5, contenders, rounds=7)


def grouped_auc(rows=10_000_000, batch=100_000):
    _, logits, labels = data.binary(rows)
    users = np.random.default_rng(0).integers(rows // 20, size=rows)

    def ours():
        head = eh.BinaryClassHead(extra_metrics=[eh.metrics.GroupedAUC("user")])
        metrics = head.metrics()
        for part in (slice(start, start + batch) for start in range(0, rows, batch)):
            head.update_metrics(metrics, {"user": users[part]}, logits[part], labels[part])
        return {"grouped_auc": metrics["grouped_auc"].result()}

    def by_ranks():
        table = pd.DataFrame({"user": users, "rows": 1, "hits": labels[:, 0]})
        table["ranks"] = pd.Series(logits[:, 0]).groupby(users).rank() * table.hits
        sums = table.groupby("user").sum().query("0 < hits < rows")
        areas = (sums.ranks - sums.hits * (sums.hits + 1) / 2) / sums.hits / (sums.rows - sums.hits)
        return {"grouped_auc": np.average(areas, weights=sums.rows)}

    contenders = {OURS: once(ours), FLOOR: once(by_ranks)}
    yield Race("Grouped AUC of ten million rows", None, contenders, rounds=3, most_seconds=60)
