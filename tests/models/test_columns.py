"""Our reading of feature columns, beside TensorFlow's own, and what columns do in whole jobs."""

import shutil

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score

import estimator_heads as eh
from estimator_heads.models import networks
from tests import graphs
from tests.graphs import assert_close, v1

fc = tf.feature_column
CATEGORICAL = {
    "words": lambda: fc.categorical_column_with_vocabulary_list("word", ["a", "b"]),
    "buckets": lambda: fc.categorical_column_with_vocabulary_list("word", ["a"], num_oov_buckets=2),
    "hashed": lambda: fc.categorical_column_with_hash_bucket("word", 5),
    "ids": lambda: fc.categorical_column_with_identity("id", 4),
    "default": lambda: fc.categorical_column_with_identity("id", 3, default_value=1),
    "crossed": lambda: fc.crossed_column(["word", "id"], 5),
}


def batches(width):
    """Dense and sparse batches with padding, empty rows, unknown words and negative weights."""
    rng = np.random.default_rng(width)
    for _ in range(3):
        is_real = rng.random((5, width)) < 0.6
        is_real[0] = False
        values = {
            "word": rng.choice(["a", "b", "c", "d"], is_real.shape),
            "id": rng.integers(4, size=is_real.shape),
            "weight": np.float32(rng.choice([-1, 0.5, 2, 3], is_real.shape)),
        }
        padding = {"word": "", "id": -1, "weight": np.float32(0)}
        yield {key: tf.constant(np.where(is_real, x, padding[key])) for key, x in values.items()}
        places = np.argwhere(is_real)
        yield {key: tf.SparseTensor(places, x[is_real], x.shape) for key, x in values.items()}


def computed(build, width):
    """`build` of each batch, where every variable counts up from 0."""
    with graphs.new_graph():
        results = []
        for features in batches(width):
            with v1.variable_scope(None, "batch"):
                results.append(build(features))
        with graphs.session() as session:
            for each in v1.trainable_variables():
                each.load(np.arange(each.shape.num_elements()).reshape(each.shape) / 7, session)
            return dict(enumerate(session.run(results)))


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize(
    ("name", "combiner", "weighted"),
    [(name, "mean", False) for name in CATEGORICAL]
    + [(name, how, True) for name in ("words", "ids") for how in ("sum", "mean", "sqrtn")],
)
@pytest.mark.sweep
def test_embeddings_and_linear_terms_are_tensorflows(name, combiner, weighted, width):
    ids = CATEGORICAL[name]()
    ids = fc.weighted_categorical_column(ids, "weight") if weighted else ids
    dense = [fc.embedding_column(ids, 2, combiner, max_norm=1.0)]

    def ours(features):
        return tf.concat(
            [eh.DenseFeatures(dense)(features), networks.Wide([ids], combiner).logits(features, 2)],
            1,
        )

    def theirs(features):
        linear = v1.feature_column.linear_model(features, [ids], 2, combiner)
        return tf.concat([v1.feature_column.input_layer(features, dense), linear], 1)

    assert_close(computed(ours, width), computed(theirs, width))


def weighted_sums(words, weights):
    column = fc.categorical_column_with_vocabulary_list("word", ["a", "b", "c"])
    column = fc.weighted_categorical_column(column, "weight")
    layer = eh.DenseFeatures(
        [fc.embedding_column(column, 3, "sum", lambda shape, dtype: tf.eye(3))]
    )
    return layer({"word": tf.constant(words), "weight": weights})


def test_dense_weights_go_with_the_ids_in_their_places():
    words = [["a", ""], ["b", "c"]]
    assert_close(weighted_sums(words, tf.constant([[2.0, 1], [3, 4]])), [[2, 0, 0], [0, 3, 4]])
    assert_close(weighted_sums(words, tf.constant([[2.0, 1], [0, 4]])), [[2, 0, 0], [0, 0, 4]])
    for wrong in (tf.constant([[2.0], [3]]), tf.sparse.from_dense([[2.0, 1], [3, 4]])):
        with pytest.raises(tf.errors.InvalidArgumentError, match="needs a weight for each id"):
            weighted_sums(words, wrong)


def head_model(column):
    return eh.training.HeadModel(
        eh.DenseFeatures([column]), eh.RegressionHead(column.variable_shape[-1])
    )


def test_an_export_has_its_own_copy_of_a_vocabulary_with_buckets(tmp_path):
    (path := tmp_path / "words").write_text("a\nb\n")
    words = fc.categorical_column_with_vocabulary_file("word", str(path), num_oov_buckets=2)
    (model := head_model(fc.indicator_column(words)))({"word": tf.constant([["a"]])})
    specs = {"word": tf.TensorSpec([None, 1], tf.string)}
    folder = model.export_saved_model(
        tmp_path / "export", eh.export.build_raw_serving_input_receiver_fn(specs)
    )
    path.unlink()
    served = tf.saved_model.load(shutil.move(folder, tmp_path / "moved"))
    found = served.signatures["predict"](word=tf.constant([["b"]]))
    assert_close(found["predictions"], [[0, 1, 0, 0]])


@tf.keras.utils.register_keras_serializable("tests")
def halved(x):
    return x / 2


def test_a_normalizer_is_saved_if_keras_can_find_it_again(tmp_path):
    def saved(function):
        model, x = head_model(fc.numeric_column("x", normalizer_fn=function)), tf.constant([[4.0]])
        model({"x": x})
        model.save(tmp_path / "model.keras")
        return tf.keras.models.load_model(tmp_path / "model.keras")({"x": x})

    assert_close(saved(halved), [[2]])
    with pytest.raises(ValueError, match="to be saved, a normalizer_fn must be"):
        saved(lambda x: x / 2)


def rows():
    features = {"a": [[0], [1], [2], [1]], "b": [[1], [2], [0], [0]], "user": [[7], [7], [8], [8]]}
    return tf.data.Dataset.from_tensors((features, [[0], [1], [1], [0]]))


@pytest.fixture
def table(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        session.run(tf.Variable([[1.0], [2], [3]], name="table").initializer)
        return v1.train.Saver().save(session, str(tmp_path / "table"))


def embedding_model(column):
    def model_fn(features, labels, mode):
        logits, sgd = eh.DenseFeatures([column])(features), v1.train.GradientDescentOptimizer(0.0)
        return eh.RegressionHead().create_estimator_spec(features, mode, logits, labels, sgd)

    return model_fn


def test_an_embedding_that_is_loaded_from_a_checkpoint_reads_no_batch(tmp_path, table):
    ids = fc.categorical_column_with_identity("a", 3)
    column = fc.embedding_column(ids, 1, ckpt_to_load_from=table, tensor_name_in_ckpt="table")
    results = eh.Estimator(embedding_model(column), tmp_path / "model").train(rows).evaluate(rows)
    assert_close([results["global_step"], results["prediction/mean"]], [1, 2])


def test_new_words_may_start_from_any_initializer(tmp_path, table):
    (old := tmp_path / "old").write_text("a\nb\nc\n")
    (new := tmp_path / "new").write_text("c\nd\ne\n")
    start = tf.keras.initializers.GlorotUniform()
    info = v1.train.VocabInfo(str(new), 3, 0, str(old), backup_initializer=start)
    name = "dense_features/a_embedding/embedding_weights"
    settings = eh.WarmStartSettings(table, None, {name: info}, {name: "table"})
    model_fn = embedding_model(fc.embedding_column(fc.categorical_column_with_identity("a", 3), 1))
    job = eh.Estimator(model_fn, tmp_path / "model", warm_start_from=settings).train(rows)
    kept, *drawn = job.get_variable_value(name)[:, 0]
    assert kept == 3
    assert all(0 < abs(each) <= 2**0.5 for each in drawn)


@pytest.mark.estimator
def test_a_linear_model_with_no_optimizer_trains_as_on_2_15(tmp_path):
    ids = fc.categorical_column_with_identity("a", 3)
    crossed = [fc.crossed_column([ids, f"k{i}"], 3) for i in range(29)]

    def input_fn():
        return rows().map(lambda x, y: (x | {f"k{i}": x["b"] for i in range(29)}, y))

    jobs = [
        library.LinearClassifier([ids, *crossed], tmp_path / library.__name__, optimizer=None)
        for library in (eh, tf.estimator)
    ]
    assert_close(*(job.train(input_fn).evaluate(input_fn)["loss"] for job in jobs))


@pytest.mark.estimator
def test_a_linear_model_of_shared_embeddings_resumes_from_2_15(tmp_path):
    with tf.Graph().as_default():
        columns = fc.shared_embeddings([fc.categorical_column_with_identity(k, 3) for k in "ab"], 2)
    theirs = tf.estimator.LinearClassifier(columns, tmp_path).train(lambda: rows().repeat(3))
    ours, loss = eh.LinearClassifier(columns, tmp_path), theirs.evaluate(rows)["loss"]
    assert_close(ours.evaluate(rows)["loss"], loss)
    assert ours.train(rows).evaluate(rows)["global_step"] == 4


def test_a_baseline_takes_nested_numbers_as_one_feature(tmp_path):
    def input_fn():
        return {"x": ((1,), (2,))}, ((3.0,), (3.0,))

    job = eh.BaselineRegressor(tmp_path, optimizer=v1.train.GradientDescentOptimizer(0.5))
    assert job.train(input_fn, steps=1).evaluate(input_fn, 1)["loss"] == 0


def test_pandas_input_takes_arrays_as_labels_and_names_a_column_of_times():
    frame = pd.DataFrame({"x": [1.0, 2.0]}, index=[5, 9])
    for labels in (np.array([0, 1]), [0, 1]):
        ((_, found),) = eh.pandas_input_fn(frame, labels, shuffle=False)()
        assert found.numpy().tolist() == [0, 1]
    for zone in (None, "UTC"):
        with pytest.raises(ValueError, match=r"x\['when'\] must be .* turn times into numbers"):
            eh.pandas_input_fn(frame.assign(when=pd.Timestamp(0, tz=zone)), shuffle=False)


def test_a_sparse_feature_is_forwarded_with_its_gaps_filled():
    head = eh.RegressionHead(forward_features=["id"])
    features = {"id": tf.SparseTensor([[1, 0]], ["b"], [2, 1])}
    found = head.served_predictions(features, [[0.0], [0.0]])["id"]
    assert found.numpy().tolist() == [[b""], [b"b"]]


def test_add_metrics_takes_a_grouped_auc(tmp_path):
    job = eh.LinearClassifier([fc.categorical_column_with_identity("a", 3)], tmp_path).train(rows)
    scores = [row["logits"][0] for row in job.predict(rows)]
    added = eh.add_metrics(job, lambda: {"by_user": eh.metrics.GroupedAUC("user")})
    expected = (roc_auc_score([0, 1], scores[:2]) + roc_auc_score([1, 0], scores[2:])) / 2
    assert_close(added.evaluate(rows)["by_user"], expected)
