"""Heads as JSON, and whole models in `.keras` files."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.training import head_config
from tests.heads.catalog import CASES
from tests.stacks import child_environment
from tests.training.models import (
    KERNEL,
    compiled,
    data,
    keras,
    linear,
    sparing_adamw,
    two_heads,
)

LOGITS, LABELS = np.array([[1.0], [-2.0]], np.float32), np.array([[3.0], [1.0]], np.float32)


def restored(head):
    return head_config.deserialize(json.loads(json.dumps(head_config.serialize(head))))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_every_head_is_restored(case):
    reduction, sample = eh.Reduction.SUM_OVER_WEIGHTS, case.sample(5)
    head = restored(case.make(words=bool(case.classes), loss_reduction=reduction))
    labels = case.as_words(sample.labels) if case.classes else sample.labels
    loss = head.loss(labels=labels, logits=sample.logits, features=sample.features)
    assert float(loss) == pytest.approx(case.loss(sample, reduction), 1e-5)


@pytest.mark.parametrize(
    "words",
    [
        [b"caf\xc3\xa9", b"\xff"],
        np.array([b"caf\xc3\xa9", b"\xff"]),
        np.array(["café", b"\xff"], object),
        dict.fromkeys(["café", b"\xff"]).keys(),
    ],
    ids=["bytes", "array", "objects", "keys"],
)
def test_vocabularies(words):
    classes = restored(eh.BinaryClassHead(label_vocabulary=words)).predictions(LOGITS)["classes"]
    assert classes.numpy().tolist() == [[b"\xff"], ["café".encode()]]


def test_every_public_metric():
    m = eh.metrics
    classes = [m.TopKAccuracy(2), m.F1("micro"), m.ConfusionMatrix(), m.CalibrationError(bins=7)]
    labels = [m.PerClassPrecision(), m.PerClassRecall(), m.MacroAUC(), m.AveragePrecision("macro")]
    heads = [
        eh.MultiClassHead(np.int64(3), name="a", extra_metrics=classes),
        eh.MultiLabelHead(2, name="b", extra_metrics=tuple(labels)),
        eh.RegressionHead(name="c", extra_metrics=[m.MAE(), m.RMSE(), m.R2()]),
        eh.BinaryClassHead(name="d", extra_metrics=[m.NormalizedEntropy(), m.CalibrationRatio()]),
    ]
    head = restored(eh.MultiHead(heads))
    assert list(head.metrics()) == list(eh.MultiHead(heads).metrics())
    assert head.heads["a"].constructor_arguments[1]["extra_metrics"][3].bins == 7


@eh.training.serializable
def doubled(weights):
    return 2 * weights


@keras.utils.register_keras_serializable("tests")
def absolute_error(labels, logits):
    return tf.abs(labels - logits)


@keras.utils.register_keras_serializable("tests")
class Cubed(keras.losses.Loss):
    def call(self, labels, logits):
        return tf.abs(labels - logits) ** 3


@eh.training.serializable
class PowerHead(eh.SingleHead):
    def __init__(self, power, **options):
        super().__init__(eh.metrics.Task(eh.metrics.Kind.REGRESSION, 1), **options)
        self.power = power

    def unreduced_loss(self, labels, logits):
        return tf.abs(labels - logits) ** self.power


@eh.training.serializable
@dataclasses.dataclass(frozen=True)
class Rows(eh.metrics.Metric):
    name: str = "rows"

    def sums(self, batch):
        return {"rows": batch.weight}

    def result(self, sums):
        return sums["rows"]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: eh.RegressionHead(loss_fn=absolute_error), 2.5),
        (lambda: eh.RegressionHead(loss_fn=keras.losses.Huber(delta=0.5)), 1.125),
        (lambda: eh.RegressionHead(loss_fn=Cubed()), 17.5),
        (lambda: PowerHead(4), 48.5),
        (lambda: eh.RegressionHead(1, tf.feature_column.numeric_column("w")), 11),
        (
            lambda: eh.RegressionHead(
                1, tf.feature_column.numeric_column("w", normalizer_fn=doubled)
            ),
            22,
        ),
    ],
    ids=["function", "keras loss", "own loss", "own head", "column", "normalizer"],
)
def test_functions_and_objects(make, expected):
    """The errors are 2 and 3, and the weights 1 and 2."""
    assert float(restored(make()).loss(LABELS, LOGITS, {"w": [1.0, 2.0]})) == pytest.approx(
        expected
    )


def test_a_link_function_and_a_metric_of_ones_own():
    head = restored(eh.RegressionHead(inverse_link_fn=tf.exp, extra_metrics=[Rows("seen")]))
    np.testing.assert_allclose(head.predictions(LOGITS)["predictions"], np.exp(LOGITS), 1e-6)
    assert "seen" in head.metrics()


def test_version_1_goes_on_loading():
    saved = """{"version": 1, "head": {"call": ["eh.MultiHead", [[
        {"call": ["eh.RegressionHead", [1], {"name": "r", "loss_fn": {"keras_loss": [
            "Huber", {"dict": [["delta", 0.5]]}]}, "extra_metrics": {"tuple": [
            {"call": ["eh.metrics.MAE", [], {}]}]}, "weight_column": {"numeric_column": {"dict": [
            ["key", "w"], ["dtype", {"dtype": "float32"}]]}}}]}
        ]], {"head_weights": {"array": ["float64", [4.0]]}}]}}"""
    head = head_config.deserialize(json.loads(saved))
    assert float(head.loss({"r": LABELS}, LOGITS, {"w": [1.0, 0.0]})) == pytest.approx(1.75)
    assert "mae/r" in head.metrics()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"version": 2, "head": None}, "saved in version 1, got 2"),
        ({"version": 1, "head": {"call": ["os.system", [], {}]}}, "'os.system', which is not reg"),
        ({"version": 1, "head": {"pickle": ""}}, "not understood"),
    ],
)
def test_configs_that_cannot_be_read(config, message):
    with pytest.raises(ValueError, match=message):
        head_config.deserialize(config)


class Unregistered(eh.RegressionHead):
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: eh.RegressionHead(loss_fn=lambda labels, logits: logits), "loss_fn of Regression"),
        (Unregistered, r"Unregistered.*eh\.training\.serializable"),
        (lambda: eh.BinaryClassHead(thresholds=iter([0.5])), "thresholds .* an iterator"),
    ],
    ids=["lambda", "subclass", "iterator"],
)
def test_a_refusal_spares_the_earlier_file(make, message, tmp_path):
    path, model = tmp_path / "model.keras", compiled(linear(KERNEL[:, :1]), make())
    path.write_text("earlier")
    with pytest.raises(NotImplementedError, match=message):
        model.save(path)
    assert path.read_text() == "earlier"
    model.save_weights(str(tmp_path / "model.weights.h5"))
    model.set_weights([np.zeros((3, 1)), np.zeros(1)])
    model.load_weights(str(tmp_path / "model.weights.h5"))
    np.testing.assert_array_equal(model.get_weights()[0], KERNEL[:, :1])


def test_a_list_that_changes_later_does_not_change_the_saved_head():
    words = ["no", "yes"]
    head = eh.BinaryClassHead(label_vocabulary=words)
    words.reverse()
    assert restored(head).predictions(LOGITS)["classes"].numpy().tolist() == [[b"yes"], [b"no"]]


_GO_ON = """
import sys, numpy as np, tensorflow as tf, estimator_heads
from tests.training.models import data
model = tf.keras.models.load_model(sys.argv[1])
loss = model.train_on_batch(*data(8, seed=1))[0]
np.savez(sys.argv[2], *model.get_weights(), loss=loss, step=model.optimizer.iterations.numpy())
"""


@pytest.mark.tf_keras
@pytest.mark.slow
def test_training_goes_on_in_a_new_process(tmp_path):
    """Equal weights need Adam's moments, and the biases to still be spared their decay."""
    body = keras.Sequential([keras.layers.Dense(4, bias_initializer="ones"), keras.layers.Dense(2)])
    model = compiled(body, two_heads(), sparing_adamw())
    model.train_on_batch(*data(8))
    model.save(tmp_path / "model.keras")
    command = [sys.executable, "-c", _GO_ON, tmp_path / "model.keras", tmp_path / "after.npz"]
    subprocess.run(command, env=child_environment(), check=True)

    after = np.load(tmp_path / "after.npz")
    assert after["loss"] == pytest.approx(model.train_on_batch(*data(8, seed=1))[0], 1e-5)
    assert after["step"] == 2
    for i, expected in enumerate(model.get_weights()):
        np.testing.assert_allclose(after[f"arr_{i}"], expected, atol=1e-6)


def test_a_model_that_was_never_compiled_is_restored(tmp_path):
    x = data(3)[0]
    eh.training.HeadModel(linear(), two_heads(), name="both").save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    assert model.name == "both"
    predicted = model.predict(x, verbose=0)["b", "predictions"]
    np.testing.assert_allclose(predicted, x @ KERNEL[:, 1:], atol=1e-6)


def test_slices_are_saved_as_they_were_given():
    slices = {"city": ["Oslo"]}
    head = eh.BinaryClassHead(slices=slices)
    slices["city"].append("Lima")
    restored = head_config.deserialize(head_config.serialize(head))
    assert restored.metrics().keys() == head.metrics().keys()
