"""`RetrievalHead` against NumPy. The conformance suite has it on towers and replicas."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import special
from sklearn import metrics as sk

import estimator_heads as eh
from tests import graphs
from tests.graphs import assert_close
from tests.training.models import compiled, keras

QUERIES, CANDIDATES = np.random.default_rng(0).normal(size=(2, 9, 3)).astype(np.float32)
BY_NAME = {"query": QUERIES, "candidate": CANDIDATES}


def mean_loss(scores):
    return -np.diag(special.log_softmax(scores, 1)).mean()


def recalls(head, logits, labels=None, features=None):
    metrics = head.update_metrics(head.metrics(), features or {}, logits, labels)
    return [float(metric.result()) for key, metric in metrics.items() if "recall" in key]


@pytest.mark.parametrize("logits", [BY_NAME, (QUERIES, CANDIDATES), np.c_[QUERIES, CANDIDATES]])
def test_the_loss_is_corrected_for_sampling_and_recall_is_not(logits):
    features, scores = {"p": np.linspace(0.001, 0.9, 9)}, QUERIES @ CANDIDATES.T
    head = eh.RetrievalHead(3, temperature=0.2, top_k=[1, 3], sampling_probability_column="p")
    assert_close(head.loss(None, logits, features), mean_loss(scores / 0.2 - np.log(features["p"])))
    expected = [sk.top_k_accuracy_score(range(9), scores, k=k) for k in (1, 3)]
    assert_close(recalls(head, logits, None, features), expected)


@pytest.mark.parametrize("ids", [np.array(list("abcabcaéf")), (np.arange(9) % 4) * 2**40 - 1])
def test_duplicates_are_no_wrong_answers(ids):
    is_masked = (ids[:, None] == ids) & ~np.eye(9, dtype=bool)
    expected = mean_loss(np.where(is_masked, -np.inf, QUERIES @ CANDIDATES.T))
    head = eh.RetrievalHead(3)
    assert_close(head.loss(ids, BY_NAME), expected)
    assert_close(
        tf.function(head.loss, jit_compile=True)(head.encode_labels(ids), BY_NAME), expected
    )


def test_a_constant_model_scores_as_chance_does():
    assert_close(recalls(eh.RetrievalHead(3, top_k=[1, 3]), np.zeros((9, 6))), [1 / 9, 3 / 9])


def test_one_side_is_enough_to_predict():
    predictions = eh.RetrievalHead(3).predictions({"query": QUERIES})
    assert_close(predictions, {"query_embedding": QUERIES})


@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("join", [lambda x: x, eh.whole_batch])
def test_towers_count_each_candidate_once(rows, join):
    def model_fn(features, labels, mode):
        return eh.RetrievalHead(3).create_estimator_spec({}, mode, join(features))

    sides = {side: value[:rows] for side, value in BY_NAME.items()}
    with graphs.new_graph(), graphs.session() as session:
        features, feed = graphs.placeholders(sides)
        spec = eh.replicate_model_fn(model_fn, devices=graphs.cpus(3))(features, None, "eval")
        loss = session.run(spec.loss, feed(sides))
    assert_close(loss, mean_loss(sides["query"] @ sides["candidate"].T))


def test_keras_fits_without_labels():
    inputs = {side: keras.Input([3], name=side) for side in BY_NAME}
    towers = {k: keras.layers.Dense(3, kernel_initializer="identity")(x) for k, x in inputs.items()}
    model = compiled(keras.Model(inputs, towers), eh.RetrievalHead(3))
    losses = model.fit(BY_NAME, batch_size=9, epochs=2, verbose=0).history["loss"]
    assert losses[1] < losses[0] == pytest.approx(mean_loss(QUERIES @ CANDIDATES.T))


@pytest.mark.parametrize(
    ("logits", "chance", "message"),
    [
        (BY_NAME, 0.0, "sampling probabilities must be above 0"),
        ({"user": QUERIES, "item": CANDIDATES}, 0.5, "logits must have the keys"),
        ((QUERIES[:, :2], np.c_[CANDIDATES, np.ones(9)]), 0.5, r"shape \[batch, ..., 3\]"),
    ],
)
def test_errors(logits, chance, message):
    head = eh.RetrievalHead(3, sampling_probability_column="p")
    with pytest.raises(ValueError, match=message):
        head.loss(None, logits, {"p": np.full(9, chance)})


def test_half_precision_ids_that_may_have_collided_are_refused():
    embeddings = {"query": np.eye(2), "candidate": np.eye(2)}
    with pytest.raises(ValueError, match="whole floats below 2,048"):
        eh.RetrievalHead(2).loss(np.float16([4096, 4097]), embeddings)


def test_negatives_are_checked_but_not_those_of_a_masked_row():
    head = eh.RetrievalHead(3, sampling_probability_column="p", weight_column="w")
    features, chances = {"p": np.full(9, 0.5), "w": np.arange(9)}, np.full((9, 1), 0.5)
    logits = BY_NAME | {"negatives": CANDIDATES[:, None], "negative_probabilities": chances}
    expected = head.loss(None, logits, features)
    chances[0] = 0
    assert_close(head.loss(None, logits, features), expected)
    with pytest.raises(ValueError, match="negative_ids must have the leading axes"):
        head.loss(None, logits | {"negative_ids": [[1] * 9]}, features)
    chances[1] = 0
    with pytest.raises(ValueError, match="negative_probabilities must be above 0"):
        head.loss(None, logits, features)
