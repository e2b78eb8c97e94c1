"""`contrib.crf`, beside an enumeration of all paths."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.compat.graph_internals import control_flow_version
from tests import graphs
from tests.distribute.harness import model_of, random_batch, step
from tests.graphs import assert_close, v1

crf = eh.contrib.crf


def sample(steps, tags, seed=0):
    rng = np.random.default_rng(seed)
    lengths = np.int32([steps, 0, 1, max(steps - 1, 0), steps])
    inputs, transitions = rng.normal(size=(5, steps, tags)), rng.normal(size=(tags, tags))
    labels = rng.integers(tags, size=(5, steps))
    is_padding = np.arange(steps) >= lengths[:, None]
    inputs[is_padding], labels[is_padding] = np.nan, -1
    return np.float32(inputs), labels, lengths, np.float32(transitions)


def score(inputs, transitions, path):
    moves = sum(transitions[pair] for pair in itertools.pairwise(path))
    return sum(inputs[pair] for pair in enumerate(path)) + moves


def enumerated(inputs, labels, lengths, transitions):
    """Each row's log likelihood, best path and best score."""
    for row, label, length in zip(inputs, labels, lengths, strict=True):
        paths = list(itertools.product(range(len(transitions)), repeat=length))
        scores = [score(row, transitions, path) for path in paths]
        likelihood = score(row, transitions, label[:length]) - np.logaddexp.reduce(scores)
        best = [*paths[np.argmax(scores)], *[0] * (len(row) - length)]
        yield likelihood, best, max(scores)


def results(inputs, labels, lengths, transitions):
    likelihood, _ = crf.crf_log_likelihood(inputs, labels, lengths, transitions)
    tags, best = crf.crf_decode(inputs, transitions, lengths)
    return {"likelihood": likelihood, "tags": tags, "best": best}


@pytest.mark.parametrize(("steps", "tags"), [(4, 3), (1, 2), (3, 1)])
@pytest.mark.parametrize("mode", ["eager", "v1 loops", "v2 loops"])
def test_likelihoods_and_best_paths(steps, tags, mode):
    given = sample(steps, tags)
    if mode == "eager":
        found = {key: each.numpy() for key, each in results(*given).items()}
    else:
        with graphs.new_graph(), control_flow_version(v2=mode == "v2 loops"):
            shapes = [None, None, tags], [None, None], [None], [tags, tags]
            fed = list(map(v1.placeholder_with_default, given, shapes))
            with graphs.session() as session:
                found = session.run(results(*fed))
    assert found["tags"].dtype == np.int32
    expected = map(np.array, zip(*enumerated(*given), strict=True))
    assert_close(found, dict(zip(("likelihood", "tags", "best"), expected, strict=True)))


def test_the_gradient_is_that_of_the_enumeration():
    inputs, labels, lengths, transitions = sample(3, 2)
    with graphs.new_graph():
        likelihood, variable = crf.crf_log_likelihood(inputs, labels, lengths)
        assert variable.op.name == "transitions"
        (gradient,) = tf.gradients(likelihood, variable)
        with graphs.session() as session:
            session.run(variable.assign(transitions))
            found = session.run(tf.convert_to_tensor(gradient))

    def total(changed):
        return sum(row[0] for row in enumerated(np.float64(inputs), labels, lengths, changed))

    nudges = 1e-5 * np.eye(4).reshape(4, 2, 2)
    expected = [(total(transitions + each) - total(transitions - each)) / 2e-5 for each in nudges]
    np.testing.assert_allclose(found.ravel(), expected, atol=1e-4)


def test_numpys_decoder():
    given = sample(4, 3)
    _, path, best = next(enumerated(*given))
    assert crf.viterbi_decode(given[0][0], given[3]) == (path, pytest.approx(best))


def test_on_towers_it_is_one_devices():
    def loss_of(z, y, f, w):
        logits = (z * f["x"])[:, :, None] * [1.0, -1.0]
        tags, lengths = tf.cast(f["x"] > 0, tf.int32), 2 + tf.cast(y[:, 0] > 0, tf.int32)
        return -tf.reduce_mean(crf.crf_log_likelihood(logits, tags, lengths, w[:2] * [1, 2])[0])

    model_fn, batch = model_of(loss_of), random_batch(5)
    assert_close(step(model_fn, batch, towers=2), step(model_fn, batch))
