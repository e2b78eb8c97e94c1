import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.training import evaluate, train_epoch
from tests.training.models import (
    Reference,
    assert_holds,
    batched,
    by_example,
    compiled,
    data,
    keras,
    linear,
    mirrored,
    two_heads,
    written,
)


@pytest.mark.tf_keras
def test_summaries_average_by_example_and_steps_go_on(tmp_path):
    """Five batches an epoch, the last of 2 rows. The window up to step 6 spans both epochs."""
    arrays, reference = data(34), Reference(l2=0.1)
    model = compiled(linear(kernel_regularizer=keras.regularizers.L2(0.1)), two_heads())
    writer = tf.summary.create_file_writer(str(tmp_path))
    for _ in range(2):
        results = train_epoch(model, batched(arrays, 8), log_every=2, writer=writer, verbose=False)

    steps, found = reference.steps(arrays, 8) + reference.steps(arrays, 8), written(tmp_path)
    assert_holds(results, by_example(steps[5:]))
    assert list(found["loss"]) == [2, 4, 6, 8, 10]
    windows = {"": [(0, 2), (2, 4), (4, 6), (6, 8), (8, 10)], "epoch/": [(0, 5), (5, 10)]}
    for prefix, spans in windows.items():
        for start, end in spans:
            for key, value in by_example(steps[start:end]).items():
                assert found[prefix + key][end] == pytest.approx(value, 1e-5), (prefix, key, end)
    assert found["epoch/auc/a"][10] == pytest.approx(results["auc/a"])


def test_evaluate_changes_nothing_and_writes_at_the_training_step(tmp_path):
    arrays, reference = data(20), Reference()
    model = compiled(linear(), two_heads())
    train_epoch(model, batched(arrays, 8), verbose=False)
    reference.epoch(arrays, 8)
    writer = tf.summary.create_file_writer(str(tmp_path))
    results = evaluate(model, batched(arrays, 6), writer=writer, verbose=False)
    assert_holds(results, reference.epoch(arrays, 20, train=False))
    reference.assert_matches(model.get_weights())
    assert written(tmp_path)["loss/b"] == {3: pytest.approx(results["loss/b"])}


def test_evaluate_needs_no_optimizer_and_returns_arrays():
    head = eh.BinaryClassHead(extra_metrics=[eh.metrics.ConfusionMatrix()])
    model = eh.training.HeadModel(linear(np.ones((1, 1))), head)
    results = evaluate(model, [(np.array([[-1.0], [1.0], [2.0]]), np.array([0, 0, 1]))])
    np.testing.assert_array_equal(results["confusion_matrix"], [[1, 1], [0, 1]])
    with pytest.raises(ValueError, match=r"Call model\.compile"):
        train_epoch(model, [])


def test_progress_shows_the_means(capsys):
    model, dataset = compiled(linear(), two_heads()), batched(data(20), 8)
    results = train_epoch(model, dataset)
    shown = capsys.readouterr().out.splitlines()[-1]
    assert "3/3" in shown
    for key in ("loss", "loss/a", "auc/a"):
        assert f" {key}: {results[key]:.4f}" in shown
    train_epoch(model, dataset, verbose=False)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("read", [iter, lambda dataset: dataset])
def test_steps_cut_an_endless_input_which_then_goes_on(read):
    arrays, reference = data(32), Reference()
    model, dataset = compiled(linear(), two_heads()), batched(arrays, 8).repeat()
    with pytest.raises(ValueError, match="endless dataset needs steps"):
        train_epoch(model, dataset)
    batches = read(dataset)
    for _ in range(2):
        train_epoch(model, batches, steps=2, verbose=False)
    reference.epoch(arrays, 8)
    reference.assert_matches(model.get_weights())


def test_compiling_again_takes_effect():
    model, dataset = compiled(linear(), two_heads()), batched(data(8), 8)
    train_epoch(model, dataset, verbose=False)
    before = model.get_weights()[0]
    model.compile(keras.optimizers.SGD(0.0))
    train_epoch(model, dataset, verbose=False)
    np.testing.assert_array_equal(model.get_weights()[0], before)


def test_a_nan_loss_stops_the_loop():
    x, labels, _ = data(40)
    x[17] = np.nan
    model = compiled(linear(), two_heads())
    with pytest.raises(FloatingPointError, match=r"must be finite, got .*'loss/b': nan.* batch 3 "):
        train_epoch(model, batched((x, labels), 8), verbose=False)
    assert model.optimizer.iterations.numpy() == 3


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ([], {}, "must have a batch left"),
        (data(4)[0], {}, r"must give tuples \(features, labels\)"),
        ([data(4)], {"log_every": 0}, "log_every must be an integer of at least 1, got 0"),
        ([data(4)], {"steps": -1}, "steps must be an integer of at least 1, got -1"),
    ],
)
def test_bad_arguments(dataset, options, message):
    with pytest.raises(ValueError, match=message):
        train_epoch(compiled(linear(), two_heads()), dataset, **options)


def test_bad_types():
    with pytest.raises(TypeError, match="model must be a HeadModel"):
        evaluate(linear(), [data(4)])
    with mirrored(2).scope():
        model = compiled(linear(), two_heads())
    with pytest.raises(TypeError, match=r"several replicas, dataset must be a tf\.data\.Dataset"):
        evaluate(model, [data(4)])
