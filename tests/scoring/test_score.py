"""`estimator-heads score`, on a model whose predictions are known."""

import csv
import sys

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.command.main import main
from tests.graphs import v1

CLEAN = (
    'id,x,pair,tags,unused\n007,1.5,"[1, 2]","[1, 2]",a\n=1+1,-2,"[0, 0]",,b\né,1e1,"[3, 4]",5,\n'
)
EXPECTED = [["id", "predictions"], ["007", "7.5"], ["'=1+1", "-2.0"], ["é", "22.0"]]
PARSING = {
    "id": tf.io.FixedLenFeature([], tf.string),
    "x": tf.io.FixedLenFeature([1], tf.float32),
    "pair": tf.io.FixedLenFeature([2], tf.int64),
    "tags": tf.io.VarLenFeature(tf.int64),
}
RAW = {
    "id": tf.TensorSpec([None], tf.string),
    "x": tf.TensorSpec([None, 1]),
    "pair": tf.TensorSpec([None, 2], tf.int64),
    "tags": tf.SparseTensorSpec([None, None], tf.int64),
}


def model_fn(features, mode):
    if mode == eh.ModeKeys.TRAIN:
        step = v1.train.get_global_step().assign_add(1)
        return eh.EstimatorSpec(mode, loss=tf.constant(0.0), train_op=step)
    total = tf.reduce_sum(features["pair"], 1) + tf.sparse.reduce_sum(features["tags"], 1)
    logits = features["x"] + tf.cast(tf.reshape(total, [-1, 1]), tf.float32)
    return eh.RegressionHead(forward_features=["id"]).create_estimator_spec(features, mode, logits)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    estimator = eh.Estimator(model_fn, folder / "model").train(lambda: {}, steps=1)
    receivers = {
        "parsing": eh.export.build_parsing_serving_input_receiver_fn(PARSING),
        "fixed": eh.export.build_parsing_serving_input_receiver_fn(PARSING, 2),
        "raw": eh.export.build_raw_serving_input_receiver_fn(RAW),
    }
    for name, receiver in receivers.items():
        estimator.export_saved_model(folder / name, receiver)
    return folder


@pytest.fixture
def score(exports, tmp_path, monkeypatch):
    def run(content, *flags, export="parsing", name="in.csv"):
        monkeypatch.chdir(tmp_path)
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        arguments = ["score", str(exports / export), name, "-o", "out.csv", *flags]
        monkeypatch.setattr(sys, "argv", ["", *arguments])
        main()
        return list(csv.reader((tmp_path / "out.csv").read_text(encoding="utf-8").splitlines()))

    return run


@pytest.mark.parametrize("export", ["parsing", "fixed", "raw"])
def test_each_row_gets_its_predictions(score, export):
    assert score(CLEAN, "--batch-size=2", export=export) == EXPECTED
    assert score(CLEAN.partition("\n")[0], export=export) == EXPECTED[:1]


def test_a_file_as_a_spreadsheet_saves_it(score):
    saved = "\ufeff" + CLEAN.replace(",x,", ", x ,").replace(",5,", ",5.0,") + ",,,,\n\n"
    assert score(saved.replace("\n", "\r\n")) == EXPECTED
    assert score("id;x;pair;tags\n007;1.5;[1,2];3", "--delimiter=;") == EXPECTED[:2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("pair", "Pair"), r"in.csv:1: .* columns \['pair'\]"),
        ("id;x;pair;tags\n", "in.csv:1: .*--delimiter"),
        (CLEAN.replace("unused", "x"), r"once, got \['x'\] again"),
        (CLEAN.replace("-2", '"2,5"'), "in.csv:3: column 'x' must be a number.*'2,5'"),
        (CLEAN.replace("-2", "nan"), "in.csv:3: column 'x' must be a number"),
        (CLEAN.replace("-2", ""), "in.csv:3: column 'x' must have a value"),
        (CLEAN.replace("-2", "2,5"), "in.csv:3: expected 5 cells, got 6"),
        (CLEAN.replace(",5,", ",1.23457E+11,"), "in.csv:4: column 'tags' must be an integer"),
        (CLEAN.replace("0, 0", "0"), "in.csv:3: column 'pair' must be a list of 2"),
        (CLEAN.encode("cp1252"), "must be UTF-8"),
    ],
)
def test_a_fault_is_named_and_leaves_no_file(score, content, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        score(content)
    assert [each.name for each in tmp_path.iterdir()] == ["in.csv"]


def write_examples(path, xs):
    with tf.io.TFRecordWriter(str(path), "GZIP" if path.suffix == ".gz" else "") as writer:
        for x in xs:
            example = tf.train.Example()
            features = example.features.feature
            features["id"].bytes_list.value.append(b"a")
            features["x"].float_list.value.extend(x)
            features["pair"].int64_list.value.extend([1, 0])
            writer.write(example.SerializeToString())


@pytest.mark.parametrize(("export", "name"), [("parsing", "in.gz"), ("raw", "in.tfrecord")])
def test_tfrecords(score, tmp_path, export, name):
    write_examples(tmp_path / name, np.arange(1200.0)[:, None])
    rows = score(None, export=export, name=name)
    assert [float(row[1]) for row in rows[1:]] == list(range(1, 1201))
    write_examples(tmp_path / name, [[1], [2], []])
    with pytest.raises(SystemExit, match=r"record 3: .*(Key: x|'x')"):
        score(None, export=export, name=name)
    with pytest.raises(SystemExit, match="no whole TFRecord file"):
        score(CLEAN, export=export, name=name)


def test_a_cut_file_is_refused_and_a_link_is_followed(score, tmp_path):
    write_examples(tmp_path / "in.tfrecord", [[1]])
    with pytest.raises(SystemExit, match="after record 1, it is no whole"):
        score((tmp_path / "in.tfrecord").read_bytes() + b"12345", name="in.tfrecord")
    (tmp_path / "out.csv").symlink_to("target.csv")
    assert score(CLEAN) == EXPECTED
    assert (tmp_path / "out.csv").is_symlink()
