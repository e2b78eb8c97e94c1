"""`RankingHead` against scikit-learn, and against NumPy over every order of the ties."""

import itertools

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import special
from sklearn import metrics as sk

import estimator_heads as eh
from tests import graphs
from tests.graphs import assert_close

LOSSES = ["softmax", "pairwise_logistic", "list_mle", "lambda_rank", "approx_ndcg"]


def draw(seed=0, rows=12):
    """Lists of up to five items, with tied scores. One is empty, and one has nothing relevant."""
    rng = np.random.default_rng(seed)
    lengths = [0, 3, 5, *rng.integers(1, 6, rows - 3)]
    labels = [rng.integers(0, 4, n).astype(np.float32) for n in lengths]
    labels[1][:] = 0
    return labels, [rng.integers(-2, 2, n).astype(np.float32) for n in lengths]


def padded(lists, fill):
    return np.float32([[*each, *[fill] * (5 - len(each))] for each in lists])


def ragged(lists):
    return tf.RaggedTensor.from_row_lengths(np.concatenate(lists), list(map(len, lists)))


def measured(head, labels, scores, features=None):
    metrics = head.update_metrics(head.metrics(), features or {}, scores, labels)
    results = {key: metric.result().numpy() for key, metric in metrics.items()}
    return results | {"loss": head.loss(labels, scores, features)}


def swapping_costs(y, s):
    """By how much NDCG changes if two items swap their places."""
    ranks, gains = np.argsort(np.argsort(-s, kind="stable")), 2.0**y - 1
    ideal = np.sort(gains)[::-1] @ (1 / np.log2(2 + np.arange(len(y))))
    costs = np.zeros((len(y), len(y)))
    for i, j in itertools.product(range(len(y)), repeat=2):
        swapped = ranks.copy()
        swapped[[i, j]] = ranks[[j, i]]
        costs[i, j] = abs(gains @ (1 / np.log2(2 + swapped) - 1 / np.log2(2 + ranks))) / ideal
    return costs


def terms(loss, y, s):
    if loss == "lambda_rank":
        pairs = np.logaddexp(0, s - s[:, None]) * (y < y[:, None])
        return np.sum(pairs * swapping_costs(y, s), 1)
    if loss == "approx_ndcg":
        ranks = [1 + special.expit((np.delete(s, i) - s[i]) * 10).sum() for i in range(len(s))]
        ideal = np.sort(2.0**y - 1)[::-1] @ (1 / np.log2(2 + np.arange(len(y))))
        return -(2.0**y - 1) / np.log2(1 + np.array(ranks)) / ideal
    if loss == "softmax":
        return -y * special.log_softmax(s)
    if loss == "pairwise_logistic":
        return np.array([np.logaddexp(0, s[y < a] - b).sum() for a, b in zip(y, s, strict=True)])
    return np.array([special.logsumexp(s[y <= a]) - b for a, b in zip(y, s, strict=True)])


def over_all_orders(metric, y, s):
    orders = [o for o in itertools.permutations(range(len(y))) if (np.diff(s[list(o)]) <= 0).all()]
    return np.mean([metric(y[list(order)] > 0) for order in orders])


@pytest.mark.parametrize("loss", LOSSES)
def test_losses_with_weights_by_item(loss):
    labels, scores = draw()
    weights = [np.linspace(0.5, 2, len(y), dtype=np.float32) for y in labels]
    lists = zip(labels, scores, weights, strict=True)
    expected = sum(terms(loss, y, s) @ w for y, s, w in lists if y.any()) / len(labels)
    head = eh.RankingHead(loss, weight_column="w")
    with tf.GradientTape() as tape:
        tape.watch(given := tf.constant(padded(scores, np.nan)))
        value = head.loss(padded(labels, -1), given, {"w": padded(weights, np.nan)})
    assert_close(value, expected)
    assert np.isfinite(tape.gradient(value, given)).all()
    assert_close(head.loss(ragged(labels), ragged(scores), {"w": ragged(weights)}), expected)


def test_list_mle_without_ties_is_the_likelihood_of_the_order():
    shares = np.exp([0.3, -1.0, 2.0])
    chance = shares[1] / shares.sum() * shares[2] / shares[[0, 2]].sum()
    loss = eh.RankingHead("list_mle_loss").loss([[0.0, 2.0, 1.0]], [[0.3, -1.0, 2.0]])
    assert_close(loss, -np.log(chance))


@pytest.mark.parametrize("seed", range(3))
def test_metrics_are_means_over_the_orders_of_ties(seed):
    labels, scores = draw(seed)
    weights = np.linspace(1, 3, len(labels))
    kept = [i for i, y in enumerate(labels) if y.any()]

    def mean(metric):
        return np.average([metric(labels[i], scores[i]) for i in kept], weights=weights[kept])

    def ndcg(k):  # scikit-learn refuses a list of one item.
        return lambda y, s: sk.ndcg_score([[*2**y - 1, 0]], [[*s, -9]], k=k)

    def precision(hits):
        return sk.average_precision_score(hits, -np.arange(len(hits)))

    expected = {
        "ndcg@2": mean(ndcg(2)),
        "ndcg@9": mean(ndcg(9)),
        "ndcg": mean(ndcg(None)),
        "mrr": mean(lambda y, s: over_all_orders(lambda hits: 1 / (1 + hits.argmax()), y, s)),
        "map": mean(lambda y, s: over_all_orders(precision, y, s)),
    }
    head = eh.RankingHead(top_k=[2, 9], weight_column="w")
    results = measured(head, padded(labels, -1), padded(scores, 7), {"w": weights})
    assert_close({key: results[key] for key in expected}, expected)


def test_lists_in_any_form_give_the_same():
    (labels, scores), head = draw(), eh.RankingHead()
    expected = measured(head, padded(labels, -1), padded(scores, 0))
    wider = np.pad(padded(scores, 0), [(0, 0), (0, 2)])
    for given in [
        (ragged(labels), ragged(scores)),
        (ragged(labels), wider),
        (ragged(labels).to_sparse(), ragged(scores)[..., None]),
        ([y.tolist() for y in labels], scores),
        (pd.Series(labels), pd.Series(scores)),
        (head.encode_labels(ragged(labels)).numpy().astype(int), padded(scores, -np.inf)),
    ]:
        assert_close(measured(head, *given), expected)


def test_a_label_without_a_score_is_an_error():
    with pytest.raises(ValueError, match="not missing, at each item that has a label"):
        eh.RankingHead().loss([[1.0, 0.0], [1.0, 2.0]], [[1.0, 0.0], [1.0]])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (lambda: tf.sparse.from_dense([[0, 1, 0], [1, 0, 0]]), "zeros included"),
        (lambda: tf.ragged.constant([[1, 0], [1]]), "as many items as the logits"),
    ],
)
def test_labels_that_leave_items_out_are_errors(labels, message):
    with pytest.raises(ValueError, match=message):
        eh.RankingHead().loss(labels(), tf.ragged.constant([[1.0, 2.0, 3.0], [1.0]]))


def test_a_feature_of_each_item_is_no_slice():
    head, pairs = eh.RankingHead(slices={"kind": [1]}), np.ones([2, 2], int)
    with pytest.raises(ValueError, match="feature 'kind' must have the leading axes"):
        measured(head, pairs, pairs, {"kind": pairs})


def test_towers_pad_ragged_predictions_alike():
    labels, scores = draw()

    def model_fn(features, labels, mode):
        return eh.RankingHead().create_estimator_spec({}, mode, features["scores"], labels)

    with graphs.new_graph():
        on_towers = eh.replicate_model_fn(model_fn, devices=graphs.cpus(3))
        spec = on_towers({"scores": ragged(scores)}, ragged(labels), eh.ModeKeys.EVAL)
        with graphs.session() as session:
            results = graphs.evaluate(session, spec.eval_metric_ops, [{}])
            results["loss"], predictions = session.run([spec.loss, spec.predictions])
    assert_close(results, measured(eh.RankingHead(), labels, scores))
    assert_close(predictions["order"], np.argsort(-padded(scores, -np.inf), kind="stable"))


def test_slices_are_of_lists():
    labels, scores = draw()
    head, kinds = eh.RankingHead(slices={"kind": [1]}), np.arange(len(labels)) % 2
    results = measured(head, labels, scores, {"kind": kinds})
    alone = measured(eh.RankingHead(), labels[1::2], scores[1::2])
    assert_close({key: results.get(f"{key}/kind=1", alone["loss"]) for key in alone}, alone)
    assert results["rows/kind=1"] == sum(y.any() for y in labels[1::2])


def test_the_docs_table_gives_the_figures_of_tensorflow_ranking():
    """They come from tensorflow-ranking 0.5.5, on TensorFlow 2.15."""
    labels = np.float32([[2, 0, 1, 3], [0, 0, 0, 0], [0, 1, -1, -1], [1, 2, 0, -1]])
    scores = np.float32([[0.3, 0.1, -0.2, 0.25], [1, 2, 3, 4], [0.5, 0.4, 0, 0], [-1, 0.2, 0.1, 0]])
    losses = {
        "approx_ndcg_loss": -0.57826686,
        "lambda_rank": 0.24741964,
        "pairwise_logistic_loss": 0.42491549 * 4,
        "softmax_loss": 3.06725097,
    }
    assert_close({name: eh.RankingHead(name).loss(labels, scores) for name in losses}, losses)
    theirs = {"ndcg": 0.60757947, "ndcg@2": 0.57278889, "mrr": 0.625, "map": 0.5625}
    zero, skip = (
        measured(eh.RankingHead(top_k=2, empty_lists=each), labels, scores)
        for each in ("zero", "skip")
    )
    assert_close({key: zero[key] for key in theirs}, theirs)
    assert_close({key: skip[key] * (1 - skip["empty_lists"] / 4) for key in theirs}, theirs)
    assert_close([zero["loss"], zero["average_loss"]], [skip["loss"], skip["average_loss"]])
