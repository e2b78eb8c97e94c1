"""`numpy_input_fn`."""

import numpy as np
import pytest

from estimator_heads.runner.inputs import numpy_input_fn


def test_batches_run_across_epochs_in_order():
    features = {"x": np.arange(3.0), "word": np.array(["a", "é", "c"])}
    batches = list(numpy_input_fn(features, [0, 1, 2], 4, 2, False)().as_numpy_iterator())
    assert [labels.tolist() for _, labels in batches] == [[0, 1, 2, 0], [1, 2]]
    assert [word.decode() for word in batches[1][0]["word"]] == ["é", "c"]


def test_shuffling_keeps_rows_together():
    ((x, y),) = numpy_input_fn(np.arange(100), -np.arange(100), shuffle=True)().as_numpy_iterator()
    assert x.tolist() == (-y).tolist() != sorted(x) == list(range(100))


def test_bad_arguments_are_explained():
    with pytest.raises(ValueError, match="equally long"):
        numpy_input_fn(np.ones(2), np.ones(3), shuffle=False)
    with pytest.raises(ValueError, match="shuffle must be True or False"):
        numpy_input_fn(np.ones(2))
