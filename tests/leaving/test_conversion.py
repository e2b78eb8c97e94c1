"""`to_keras` beside the Estimator's own predictions, and its model outside this package."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.compat.feature_columns import feature_column_v2
from tests.models import catalog
from tests.stacks import HAS_ESTIMATOR, child_environment

fc, v1 = tf.feature_column, tf.compat.v1
pytestmark = pytest.mark.filterwarnings("ignore:.*shared_embeddings are not trained")


def scrambled(estimator, input_fn=catalog.input_fn):
    """Trained for a step, and then given random weights, so that no mistake hides behind a 0."""
    path = estimator.train(input_fn, steps=1).latest_checkpoint()
    rng, reader = np.random.default_rng(0), tf.train.load_checkpoint(path)
    with tf.Graph().as_default(), v1.Session() as session:
        saver = v1.train.import_meta_graph(f"{path}.meta", clear_devices=True)
        saver.restore(session, path)
        for each in v1.global_variables():
            if each.dtype.base_dtype.is_floating and reader.has_tensor(
                each.op.name.split("/part_")[0]
            ):
                least = 0.5 if "variance" in each.name else -1
                each.load(rng.uniform(least, 1, each.shape), session)
        saver.save(session, path, write_meta_graph=False, write_state=False)
    return estimator


def logits_of(estimator, input_fn=catalog.input_fn):
    predictions = next(estimator.predict(input_fn, yield_single_examples=False))
    return predictions.get("logits", predictions.get("predictions"))


def assert_the_same(estimator, input_fn=catalog.input_fn, expected=None):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The checkpoint")
        preprocess, model = eh.to_keras(estimator)
    inputs, _ = next(iter(input_fn().map(preprocess)))
    expected = logits_of(estimator, input_fn) if expected is None else expected
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(model(inputs), expected, atol=1e-5)
    return model, {name: value.numpy() for name, value in inputs.items()}, expected


_QUICK = ("v2-dnn", "v1-linear", "v2-baseline", "v1-rmsprop")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in _QUICK)) for name in catalog.NAMES],
)
def test_each_canned_model_gives_its_logits(name, tmp_path):
    """On 2.15 the real `tf.estimator` writes the checkpoint and gives the logits."""
    real = {"v2": tf.estimator, "v1": v1.estimator} if HAS_ESTIMATOR else catalog.OURS
    expected = logits_of(scrambled(catalog.estimator_of(real, name, tmp_path)))
    assert_the_same(catalog.estimator_of(catalog.OURS, name, tmp_path), expected=expected)


def everything(form, combiner, directory):
    """Each column in both halves, so embeddings and shared ones are in a linear model too."""
    make = (
        fc.shared_embeddings if combiner != "mean" else v1.feature_column.shared_embedding_columns
    )
    weighted = catalog.categorical()[3]
    more = [*catalog.shared(make), fc.embedding_column(weighted, 3, combiner, max_norm=0.7)]
    more = more if form == "v1" or combiner != "mean" else more[2:]
    return catalog.OURS[form].DNNLinearCombinedClassifier(
        str(directory),
        [*catalog.categorical(), fc.indicator_column(weighted), *more],
        dnn_feature_columns=[*catalog.deep()[3:], *more],
        dnn_hidden_units=[4, 3],
        dnn_activation_fn=tf.tanh,  # With random weights, a whole layer of ReLUs may be dead.
        dnn_dropout=0.1,
        n_classes=3,
        batch_norm=True,
        linear_sparse_combiner=combiner,
    )


@pytest.mark.slow
@pytest.mark.parametrize("form", ["v1", "v2"])
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_every_column_in_both_halves(form, combiner, tmp_path):
    assert_the_same(scrambled(everything(form, combiner, tmp_path)))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    estimator = scrambled(everything("v2", "sqrtn", tmp_path_factory.mktemp("model")))
    return estimator, *assert_the_same(estimator)


@pytest.mark.tf_keras
def test_it_goes_on_training_in_a_head_model(converted):
    preprocess, model = eh.to_keras(converted[0])
    trained = eh.training.HeadModel(model, eh.MultiClassHead(3))
    trained.compile(tf.keras.optimizers.SGD(0.01))
    rows = catalog.input_fn().map(preprocess).take(1)
    loss = trained.evaluate(rows, verbose=0, return_dict=True)["average_loss"]
    assert loss == pytest.approx(converted[0].evaluate(catalog.input_fn, 1)["average_loss"], 1e-5)
    before = [each.numpy() for each in model.weights]
    trained.fit(rows.repeat(3), verbose=0)
    still = [w for w, x in zip(model.weights, before, strict=True) if (w.numpy() == x).all()]
    assert [w.shape for w in still if len(w.shape) == 2] == [(11, 2)]  # That column is frozen.


_WITHOUT_US = """
import sys, keras, numpy as np
model = keras.models.load_model("model.keras")
np.save("logits.npy", model.predict(dict(np.load("inputs.npz")), verbose=0))
assert keras.backend.backend() == "jax" and "estimator_heads" not in sys.modules
"""


@pytest.mark.jax
@pytest.mark.keras_3
def test_its_file_runs_on_jax_without_this_package(converted, tmp_path):
    _, model, inputs, expected = converted
    assert {type(layer).__module__.split(".")[0] for layer in model.operations} == {"keras"}
    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "inputs.npz", **inputs)
    environment = child_environment(KERAS_BACKEND="jax")
    subprocess.run([sys.executable, "-c", _WITHOUT_US], cwd=tmp_path, env=environment, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), expected, atol=1e-5)


@pytest.mark.keras_3
def test_it_runs_in_onnx_runtime(converted, tmp_path):
    import onnxruntime

    estimator, _, inputs, expected = converted
    eh.to_keras(estimator)[1].export(str(tmp_path / "model.onnx"), format="onnx", verbose=False)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    np.testing.assert_allclose(logits, expected, atol=1e-5)


def test_it_runs_in_tflite(converted):
    _, model, inputs, expected = converted
    content = tf.lite.TFLiteConverter.from_keras_model(model).convert()
    (logits,) = tf.lite.Interpreter(model_content=content).get_signature_runner()(**inputs).values()
    np.testing.assert_allclose(logits, expected, atol=1e-5)


def test_preprocess_is_exported_with_its_vocabulary_file(tmp_path):
    (words := tmp_path / "words.txt").write_text("a\nb\n")
    column = fc.categorical_column_with_vocabulary_file("word", str(words), num_oov_buckets=2)
    estimator = eh.LinearClassifier([column], str(tmp_path / "model"))
    preprocess, model = eh.to_keras(scrambled(estimator))
    expected, features = logits_of(estimator), {"word": tf.constant(catalog.batch()[0]["word"])}
    serve = tf.function(preprocess).get_concrete_function(
        {"word": tf.TensorSpec([None, 1], "string", "word")}
    )
    tf.saved_model.save(preprocess, str(tmp_path / "preprocess"), serve)
    words.unlink()
    loaded = tf.saved_model.load(str(tmp_path / "preprocess"))
    inputs = loaded.signatures["serving_default"](**features)
    np.testing.assert_allclose(model(inputs), expected, atol=1e-5)


def test_awkward_names_an_empty_column_and_an_id_beyond_the_table(tmp_path):
    numbers = [fc.numeric_column(name) for name in ("年齢", "性別", "A b", "a_b", "logits", "1st")]
    ids = fc.embedding_column(fc.categorical_column_with_identity("id", 3), 2)
    features = {each.key: np.float32([[place], [1]]) for place, each in enumerate(numbers)}

    def input_fn():
        return tf.data.Dataset.from_tensors((features | {"id": [[-1], [-1]]}, [0, 1]))

    estimator = scrambled(eh.DNNClassifier([3], [*numbers, ids], str(tmp_path)), input_fn)
    assert_the_same(eh.add_metrics(estimator, lambda: {}), input_fn)
    with pytest.raises(tf.errors.InvalidArgumentError, match="column 'id' must be below 3"):
        eh.to_keras(estimator)[0](features | {"id": [[3], [0]]})


def test_a_forgotten_batch_norm_is_warned_of_and_another_width_refused(tmp_path):
    def made(width, **options):
        return eh.DNNClassifier([width], catalog.few(), str(tmp_path), **options)

    with pytest.raises(ValueError, match="estimator must be trained"):
        eh.to_keras(made(3))
    made(3, batch_norm=True).train(catalog.input_fn, steps=1)
    with pytest.warns(RuntimeWarning, match="does not use: dnn/hiddenlayer_0/batchnorm_0/beta"):
        eh.to_keras(made(3))
    with pytest.raises(ValueError, match=r"hiddenlayer_0/bias is float32 \[3\] there"):
        eh.to_keras(made(4))
    with pytest.raises(TypeError, match=r"see eh\.training\.load_checkpoint"):
        eh.to_keras(eh.Estimator(made(3).model_fn, tmp_path))


class Scaled(feature_column_v2.NumericColumn):
    def create_state(self, state_manager):
        state_manager.create_variable(self, "scale", [1])


@pytest.mark.parametrize(
    "column",
    [
        Scaled("odd", (1,), None, tf.float32, None),
        fc.embedding_column(fc.sequence_categorical_column_with_identity("odd", 2), 2),
    ],
)
def test_a_column_that_cannot_be_carried_over_is_named(column, converted):
    with pytest.raises(ValueError, match=f"column '{column.name}' cannot be carried over"):
        eh.to_keras(eh.DNNClassifier([2], [column], converted[0].model_dir))
