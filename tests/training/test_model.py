import numpy as np
import pytest
import tensorflow as tf
from scipy import special
from sklearn import metrics as sk

import estimator_heads as eh
from tests.heads.catalog import CASES
from tests.training.models import (
    KERNEL,
    Reference,
    assert_holds,
    compiled,
    data,
    keras,
    linear,
    two_heads,
    written,
)


def identity(width):
    return keras.layers.Dense(width, kernel_initializer="identity")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
@pytest.mark.sweep
def test_every_head_trains_and_predicts(case):
    sample = case.sample(6)
    features = sample.features | {"x": sample.logits}
    model = compiled(identity(sample.logits.shape[-1]), case.make())

    predicted = model.predict(features, batch_size=4, verbose=0)[case.key]
    np.testing.assert_allclose(predicted, case.predict(sample.logits), 1e-5, 1e-6)

    logs = model.train_on_batch(features, sample.labels, return_dict=True)
    metrics = {} if case.id == "sampled" else case.average_losses(sample)
    assert_holds(logs, {"loss": case.loss(sample), **metrics})
    slopes = case.gradient(sample).reshape(-1, sample.logits.shape[-1])
    np.testing.assert_allclose(model.get_weights()[1], -0.1 * slopes.sum(0), atol=1e-5)


@pytest.mark.tf_keras
def test_fit_and_evaluate_on_arrays():
    arrays, reference = data(50), Reference(l2=0.1)
    x, labels, weights = arrays
    model = compiled(linear(kernel_regularizer=keras.regularizers.L2(0.1)), two_heads())

    options = {"sample_weight": weights, "batch_size": 16, "verbose": 0}
    history = model.fit(x, labels, epochs=2, shuffle=False, **options).history
    for epoch in range(2):
        assert_holds({k: v[epoch] for k, v in history.items()}, reference.epoch(arrays, 16))
    reference.assert_matches(model.get_weights())

    results = model.evaluate(x, labels, return_dict=True, **options)
    assert_holds(results, reference.epoch(arrays, 16, train=False))
    auc = sk.roc_auc_score(labels["a"], x @ reference.kernel[:, 0], sample_weight=weights)
    assert results["auc/a"] == pytest.approx(auc, abs=5e-4)
    listed = model.evaluate(x, labels, **options)
    assert model.metrics_names[0] == "loss"
    assert dict(zip(model.metrics_names, listed, strict=True)) == results


def test_a_step_returns_the_total_each_loss_and_the_metrics():
    batch = data(8)
    model = compiled(linear(kernel_regularizer=keras.regularizers.L2(0.1)), two_heads())
    logs = model.train_step(tf.nest.map_structure(tf.constant, batch))
    assert_holds(logs, Reference(l2=0.1).step(*batch))
    assert logs.keys() == {"loss", *two_heads().metrics([0.0])}


def test_batch_methods_report_their_own_batch():
    model, reference = compiled(linear(), two_heads()), Reference()
    for seed in range(2):
        batch = data(8, seed)
        assert_holds(model.test_on_batch(*batch, return_dict=True), reference.step(*batch, False))
        assert model.train_on_batch(*batch)[0] == pytest.approx(reference.step(*batch)["loss"])
    assert "regularization_loss/a_b" not in model.metrics_names


def test_predictions_are_the_heads_with_forwarded_features():
    x, ids = data(5)[0], np.array(["p", "q", "r", "s", "t"])
    head = eh.MultiClassHead(2, label_vocabulary=["no", "sí"], forward_features=["id"])
    model = eh.training.HeadModel(linear(), head)
    features = {"x": tf.constant(x), "id": tf.constant(ids)}
    for predictions in (model.predict(features, 2, verbose=0), model.predict_on_batch(features)):
        words = [word.decode() for word in predictions["classes"][:, 0]]
        assert words == [["no", "sí"][i] for i in np.argmax(x @ KERNEL, 1)]
        assert list(predictions["id"]) == [name.encode() for name in ids]
    np.testing.assert_allclose(model(x), x @ KERNEL, atol=1e-6)


def test_sequences_under_a_multi_head_keep_their_keys():
    x, mask = data(6)[0].reshape(2, 3, 3)[..., :2], np.ones((2, 3), bool)
    model = eh.training.HeadModel(identity(2), eh.SequentialHeadWrapper(two_heads(), "mask"))
    predictions = model.predict({"x": x, "mask": mask}, verbose=0)
    np.testing.assert_array_equal(predictions["mask"], mask)
    np.testing.assert_allclose(predictions["b", "predictions"], x[..., 1:])


class BatchLogs(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.keys = set(logs)


@pytest.mark.parametrize(
    ("tasks", "wanted", "computed"), [(2, None, True), (2, False, False), (12, None, False)]
)
def test_costly_metrics_wait_for_the_end_of_the_epoch(tasks, wanted, computed):
    rng, seen = np.random.default_rng(0), BatchLogs()
    x, y = rng.normal(size=(40, tasks)), rng.integers(0, 2, (40, tasks))
    head = eh.MultiTaskBinaryHead([f"t{i}" for i in range(tasks)])
    model = eh.training.HeadModel(identity(tasks), head, metrics_every_step=wanted)
    model.compile(keras.optimizers.SGD(0.0))
    history = model.fit(x, y, validation_data=(x, y), callbacks=[seen], verbose=0).history
    assert ("auc" in seen.keys) == computed
    assert_holds(history, dict.fromkeys(["auc", "val_auc"], sk.roc_auc_score(y, x)), 2e-3)


@pytest.mark.tf_keras
def test_callbacks_and_the_progress_bar(tmp_path, capsys):
    """Training on flipped labels lowers `val_auc`, so the first epoch is the best."""
    x, labels, _ = data(64)
    y = labels["a"]
    head = eh.BinaryClassHead(extra_metrics=[eh.metrics.ConfusionMatrix()])
    model = compiled(linear(np.array([[1], [0], [0]], np.float32)), head, keras.optimizers.SGD(1.0))
    callbacks = [
        keras.callbacks.EarlyStopping("val_auc", patience=2, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(
            str(tmp_path / "best.keras"), "val_auc", mode="max", save_best_only=True
        ),
        keras.callbacks.TensorBoard(str(tmp_path), update_freq=1, write_graph=False),
    ]
    history = model.fit(x, 1 - y, epochs=9, validation_data=(x, y), callbacks=callbacks).history

    assert len(history["val_auc"]) == 3
    assert "val_auc" in capsys.readouterr().out
    curve = written(tmp_path / "validation")["epoch_auc"]
    assert list(curve.values()) == pytest.approx(history["val_auc"])
    for restored in (model, keras.models.load_model(tmp_path / "best.keras")):
        results = restored.evaluate(x, y, return_dict=True, verbose=0)
        assert results["auc"] == pytest.approx(history["val_auc"][0])
        matrix = sk.confusion_matrix(y, restored(x).numpy() > 0)
        np.testing.assert_array_equal(results["confusion_matrix"], matrix)


@pytest.mark.parametrize("options", [{"run_eagerly": True}, {"steps_per_execution": 2}], ids=str)
def test_compile_options(options):
    arrays, reference = data(20), Reference()
    model = compiled(linear(), two_heads(), **options)
    logs = model.fit(*arrays[:2], 8, sample_weight=arrays[2], shuffle=False, verbose=0).history
    assert_holds(logs, reference.epoch(arrays, 8))
    reference.assert_matches(model.get_weights())


def test_jit_compile_predicts_class_names():
    x = data(5)[0]
    model = compiled(linear(), eh.MultiClassHead(2, None, ["no", "yes"]), jit_compile=True)
    predictions = model.predict(x, verbose=0)
    np.testing.assert_allclose(predictions["probabilities"], special.softmax(x @ KERNEL, 1), 1e-5)
    assert list(predictions["classes"][:, 0]) == [
        [b"no", b"yes"][i] for i in (x @ KERNEL).argmax(1)
    ]
    assert model.jit_compile


@pytest.mark.parametrize("argument", ["loss", "metrics", "loss_weights", "weighted_metrics"])
def test_compile_refuses_what_the_head_decides(argument):
    with pytest.raises(ValueError, match=f"head gives the loss and metrics, got \\['{argument}'"):
        compiled(linear(), two_heads(), **{argument: ["mse"]})


def test_bad_body_and_head():
    with pytest.raises(TypeError, match=r"body must be a tf\.keras layer"):
        eh.training.HeadModel(lambda x: x, two_heads())
    with pytest.raises(ValueError, match="must be Head objects"):
        eh.training.HeadModel(linear(), eh.BinaryClassHead)


@pytest.mark.keras_3
def test_weights_are_not_loaded_into_a_body_that_has_none(tmp_path):
    model = eh.training.HeadModel(keras.layers.Dense(2), two_heads())
    model.build((None, 3))
    with pytest.raises(ValueError, match="needs a built body"):
        model.load_weights(tmp_path / "model.weights.h5")


def test_the_bar_has_the_main_figures_and_the_history_all(capsys):
    head = eh.BinaryClassHead(slices={"city": [0, 1]}, intervals=True)
    given = {"x": tf.keras.Input([1], name="x")}
    model = eh.training.HeadModel(tf.keras.Model(given, tf.keras.layers.Dense(1)(given["x"])), head)
    model.compile("sgd")
    batch = {"x": np.ones((8, 1), np.float32), "city": np.arange(8) % 2}, np.arange(8) // 4
    history = model.fit(*batch, validation_data=batch, verbose=2).history
    shown = capsys.readouterr().out
    assert all(f" {key}: " in shown for key in ("loss", "auc", "val_auc"))
    assert not any(words in shown for words in ("city", "/low", "label/mean", "rows"))
    assert {"auc/city=1", "val_auc/low", "label/mean"} <= history.keys()
