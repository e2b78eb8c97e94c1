"""Vocabularies that are large, or in files."""

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

import estimator_heads as eh
from estimator_heads.training import head_config
from tests.graphs import assert_close, v1

MANY = ["", *(f"wörd {index}" for index in range(1, 100_003))]


def test_a_file_gives_what_its_lines_do_and_is_not_needed_again(tmp_path):
    words, logits = ["a b", " é", "x\u2028y"], np.eye(3)
    (path := tmp_path / "words.txt").write_bytes("\r\n".join([*words, ""]).encode("utf-8-sig"))
    heads = [eh.MultiClassHead(3, None, path), eh.MultiClassHead(3, label_vocabulary=str(path))]
    path.unlink()
    for head in [*heads, *(head_config.deserialize(head_config.serialize(h)) for h in heads)]:
        assert_close(head.loss(words, logits), eh.MultiClassHead(3).loss([0, 1, 2], logits))
        assert [each.decode() for each in head.predictions(logits)["classes"].numpy().flat] == words


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "cannot be read"), ("a\n\nb\n", "none on line 2"), ("a\nb\n", "3 entries, got 2")],
)
def test_a_bad_file_is_an_error(tmp_path, text, message):
    if text:
        (tmp_path / "words.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        eh.MultiClassHead(3, label_vocabulary=tmp_path / "words.txt")


def test_many_words_stay_out_of_the_graphs_text(tmp_path):
    head, labels = eh.MultiClassHead(len(MANY), label_vocabulary=MANY), [MANY[-1], MANY[0]]

    def model_fn(features, labels, mode):
        logits = features @ v1.get_variable("w", [2, len(MANY)], initializer=tf.zeros_initializer)
        optimizer = v1.train.GradientDescentOptimizer(1.0)
        return head.create_estimator_spec({}, mode, logits, labels, optimizer)

    def input_fn():
        return tf.data.Dataset.from_tensors((tf.eye(2), labels))

    rows = list(eh.Estimator(model_fn, tmp_path).train(input_fn).predict(input_fn))
    assert [row["classes"][0].decode() for row in rows] == labels
    assert [word.decode() for word in rows[0]["all_classes"]] == MANY
    text = (tmp_path / "graph.pbtxt").read_text()
    assert len(text) < 500_000
    with tf.Graph().as_default():
        tf.import_graph_def(text_format.Parse(text, v1.GraphDef()))
    with pytest.raises(ValueError, match="must be in the label_vocabulary"):
        head.encode_labels(["wörd 0"])
