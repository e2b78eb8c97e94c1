"""What the pictures hold, and what TensorBoard's own readers find."""

import numpy as np
import pytest
import tensorflow as tf
from tensorboard.plugins.pr_curve import metadata as pr_curve

import estimator_heads as eh
from estimator_heads.runner import events
from tests.training.models import compiled, linear

NAMES = ["_hidden", r"$\bad{$"]
X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
FEATURES, LABELS = {"x": X, "shop": np.array(["$5 or $6", "a/b"] * 20)}, (X[:, 1] > 0) * 1.0


def head(name=None):
    metrics = [eh.metrics.Curves(), eh.metrics.ConfusionMatrix()]
    slices = {"shop": ["$5 or $6", "a/b", "closed"]}
    return eh.BinaryClassHead(None, None, NAMES, name=name, extra_metrics=metrics, slices=slices)


def test_one_call_draws_it_all_with_names_as_plain_text(tmp_path):
    named = head(NAMES[0])
    metrics = named.update_metrics(named.metrics(), FEATURES, X[:, :1], LABELS)
    results = {key: metric.result().numpy() for key, metric in metrics.items()}
    figure = eh.plots.draw(results, tmp_path / "all.png", class_names=NAMES)
    roc, _, _, confusion, slices = figure.axes
    np.testing.assert_array_equal(roc.lines[0].get_xydata(), results["curves/roc/_hidden"][:, :2])
    assert roc.get_legend().get_texts()[0].get_text() == "_hidden: AUC 0.533"
    assert [label.get_text() for label in confusion.get_yticklabels()] == NAMES
    labels = slices.get_yticklabels()
    assert [label.get_text() for label in labels] == ["$5 or $6 (20)", "a/b (20)", "closed (0)"]
    assert not any(label.get_parse_math() for label in labels)
    assert slices.lines[1].get_xdata()[1] == results["auc/shop=a/b/_hidden"]
    assert (tmp_path / "all.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match=r"metrics must be sliced in the results, got \['mae'\]"):
        eh.plots.draw(results, metrics=["mae"])


def in_the_runner(directory):
    def model_fn(features, labels, mode):
        return head().create_estimator_spec(features, mode, features["x"][:, :1], labels)

    estimator = eh.Estimator(model_fn, directory)
    results = estimator.evaluate(lambda: tf.data.Dataset.from_tensors((FEATURES, LABELS)))
    return results, estimator.eval_dir()


def in_the_loop(directory):
    model = compiled(linear(np.eye(3, 1)), head())
    writer = tf.summary.create_file_writer(directory)
    return eh.training.evaluate(model, [(FEATURES, LABELS)], writer=writer), directory


@pytest.mark.parametrize("evaluate", [in_the_runner, in_the_loop])
def test_tensorboard_gets_the_curve_and_the_images(evaluate, tmp_path):
    results, directory = evaluate(str(tmp_path))
    found = tf.compat.v1.train.summary_iterator(*events.files_in(directory))
    values = {value.tag: value for event in found for value in event.summary.value}
    curve = values["curves/by_threshold"]
    assert curve.metadata.plugin_data.plugin_name == pr_curve.PLUGIN_NAME
    assert pr_curve.parse_plugin_metadata(curve.metadata.plugin_data.content).num_thresholds == 101
    recall = tf.make_ndarray(curve.tensor)[pr_curve.RECALL_INDEX, 50]
    assert recall == pytest.approx(results["recall"])
    for name in ("roc", "precision_recall", "calibration", "confusion_matrix", "auc by shop"):
        image = values[f"pictures/{name}"].image
        assert tf.io.decode_png(image.encoded_image_string).shape[:2] == (image.height, image.width)


@pytest.mark.slow
def test_the_example_finds_what_its_simulation_hides(tmp_path):
    from examples import clicks

    results = clicks.main(str(tmp_path / "evaluation.png"), str(tmp_path / "comparison.png"))
    assert results["auc/click"] > results["grouped_auc/click"] > 0.7
    assert results["auc/click/country=Norway"] < 0.6
    assert results["auc/click/country=Norway/high"] < results["auc/click/low"]


def test_ties_do_not_flatter_the_drawn_precision():
    head = eh.BinaryClassHead(name="lr=0.1", slices={"c": [0]}, extra_metrics=[eh.metrics.Curves()])
    zeros, labels = np.zeros([100, 1], int), np.arange(100) == 0
    figure = eh.plots.draw(head.update_metrics(head.metrics(), {"c": zeros}, zeros, labels))
    recall, precision = figure.axes[1].lines[0].get_path().vertices.T
    assert np.diff(recall) @ (precision[1:] + precision[:-1]) / 2 == pytest.approx(0.01)
    assert figure.axes[3].get_title() == "auc/lr=0.1 by c"
