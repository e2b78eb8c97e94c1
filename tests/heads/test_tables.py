"""Columns that carry the names of tasks, classes or heads are matched by those names."""

import numpy as np
import pandas as pd
import pytest

import estimator_heads as eh
from tests.graphs import assert_close

LOGITS = np.array([[2.0, -1.0], [0.5, 3.0], [-2.0, 1.0]], np.float32)
LABELS = np.array([[1, 0], [1, 0], [0, 1]], np.float32)
WEIGHTS = np.array([[1, 0], [2, 1], [0.5, 3]], np.float32)
ENTROPIES = np.logaddexp(0, LOGITS) - LABELS * LOGITS


def swapped(array):
    return pd.DataFrame({"b": array[:, 1], "a": array[:, 0]})


FORMS = {
    "frame": swapped,
    "with an id": lambda array: swapped(array).assign(id="row"),
    "bytes": lambda array: swapped(array).rename(columns=str.encode),
    "dict": lambda array: {"b": array[:, 1], "a": array[:, :1]},
    "numbered": pd.DataFrame,
    "other names": lambda array: pd.DataFrame(array, columns=["y", "x"]),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_labels_logits_and_weights_of_tasks(form):
    head = eh.MultiTaskBinaryHead(["a", "b"], weight_column="w")
    expected = (ENTROPIES * WEIGHTS).mean(0).sum()
    assert_close(head.loss(form(LABELS), LOGITS, {"w": WEIGHTS}), expected)
    assert_close(head.loss(LABELS, form(LOGITS), {"w": WEIGHTS}), expected)
    assert_close(head.loss(LABELS, LOGITS, {"w": form(WEIGHTS)}), expected)
    assert_close(head.predictions(form(LOGITS))["logits"], LOGITS)
    assert_close(head.encode_labels(form(LABELS)), LABELS)


@pytest.mark.parametrize("kind", [eh.MultiLabelHead, eh.MultiClassHead])
def test_columns_named_after_a_vocabulary(kind):
    head = kind(2, label_vocabulary=["a", "b"])
    softmax = np.logaddexp(*LOGITS.T) - (LABELS * LOGITS).sum(1)
    expected = (ENTROPIES if kind is eh.MultiLabelHead else softmax).mean()
    assert_close(head.loss(swapped(LABELS).astype(bool), LOGITS), expected)
    assert_close(head.loss(LABELS, swapped(LOGITS)), expected)
    assert_close(head.encode_labels(swapped(LABELS)), LABELS)


@pytest.mark.parametrize(
    "heads",
    [
        [eh.BinaryClassHead(name="a"), eh.BinaryClassHead(name="b")],
        [eh.MultiTaskBinaryHead(["a", "b"], name="tasks")],
    ],
    ids=["heads", "tasks"],
)
def test_a_multi_head_finds_its_columns(heads):
    head, expected = eh.MultiHead(heads), ENTROPIES.mean(0).sum()
    assert_close(head.loss(swapped(LABELS), LOGITS), expected)
    assert_close(head.loss(swapped(LABELS), swapped(LOGITS)), expected)


def test_names_that_match_only_in_part():
    head = eh.MultiTaskBinaryHead(["a", "b"])
    with pytest.warns(RuntimeWarning, match="columns of labels are matched by place"):
        loss = head.loss(pd.DataFrame(LABELS, columns=["b", "c"]), LOGITS)
    assert_close(loss, ENTROPIES.mean(0).sum())
    with pytest.raises(ValueError, match=r"labels by name must have the keys \['a'\]"):
        head.loss({"b": LABELS[:, 1]}, LOGITS)
