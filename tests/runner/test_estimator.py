"""`Estimator` against arithmetic."""

import functools
import gc
import os
import shutil
import weakref

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests.runner import programs
from tests.runner.programs import line_input, line_model, line_receiver, line_weight, line_with, v1


@pytest.fixture
def estimator(tmp_path):
    return eh.Estimator(line_model, tmp_path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    return eh.Estimator(line_model, directory).train(line_input(1)).train(line_input(2))


def test_steps_add_up_and_max_steps_is_a_total(estimator):
    for limit, total in [
        ({"steps": 2}, 2),
        ({"steps": 2}, 4),
        ({"max_steps": 5}, 5),
        ({"max_steps": 3}, 5),
        ({"steps": 100}, 12),
    ]:
        assert estimator.train(line_input(7), **limit) is estimator
        expected = {"global_step": total, "w": pytest.approx(line_weight(total))}
        assert programs.variables(estimator) == expected
    assert estimator.latest_checkpoint() == f"{estimator.model_dir}/model.ckpt-12"


def test_evaluate_takes_steps_a_name_and_a_checkpoint(trained):
    def input_fn():
        return tf.data.Dataset.range(4).map(lambda i: ({"x": [[tf.cast(i, tf.float32)]]}, [[0.0]]))

    results = trained.evaluate(input_fn, 3, None, f"{trained.model_dir}/model.ckpt-1", "early")
    assert results == pytest.approx({"global_step": 1, "mean": 0.2, "loss": 0.04 * 5 / 3})
    assert os.listdir(f"{trained.model_dir}/eval_early")
    assert trained.evaluate(input_fn)["mean"] == pytest.approx(1.5 * line_weight(3))


def test_predict_yields_rows_or_batches_and_leaves_the_caller_eager(trained):
    rows = trained.predict(line_input(2), predict_keys=["y"])
    assert next(rows) == {"y": pytest.approx([line_weight(3)])}
    assert tf.executing_eagerly()
    assert len(list(rows)) == 3
    (batch,) = trained.predict(line_input(1), yield_single_examples=False)
    np.testing.assert_array_equal(batch["x"], programs.X)


def test_predictions_may_be_one_tensor(trained):
    model_fn = line_with(predictions=lambda spec: spec.predictions["y"][:, 0])
    rows = eh.Estimator(model_fn, trained.model_dir).predict(line_input(1))
    assert list(rows) == pytest.approx([line_weight(3), 3 * line_weight(3)])


def test_without_a_checkpoint_results_come_with_a_warning_and_exports_not_at_all(estimator):
    with pytest.warns(RuntimeWarning, match="UNTRAINED"):
        assert estimator.evaluate(line_input(1))["loss"] == 20
    with pytest.warns(RuntimeWarning, match="UNTRAINED"):
        assert next(estimator.predict(line_input()))["y"] == 0
    with pytest.raises(ValueError, match="must hold a checkpoint"):
        estimator.export_saved_model(estimator.model_dir, line_receiver)


def test_functions_get_what_they_ask_for_and_cannot_change_params(tmp_path):
    seen = []

    def input_fn(mode, params, config, batches):
        seen.append((mode, params["sizes"].pop(), config.model_dir))
        return line_input(batches)()

    class Line(eh.Estimator):
        def __init__(self, size):
            def model_fn(features, labels, mode, params, config):
                seen.append((mode, params["sizes"].pop(), config.model_dir))
                return line_model(features, labels, mode)

            super().__init__(model_fn, tmp_path, params={"sizes": [size]})

    estimator, once = Line(7), functools.partial(input_fn, batches=1)
    estimator.train(once).evaluate(once)
    assert seen == [("train", 7, str(tmp_path))] * 2 + [("eval", 7, str(tmp_path))] * 2
    assert estimator.params == {"sizes": [7]}


def test_scaffolds_and_hooks_are_used(tmp_path):
    seen = {name: [] for name in ("training", "training_chief", "evaluation", "prediction")}

    def hooks(name):
        return lambda spec: [programs.Record(tf.constant(1), seen[name])]

    def scaffold(spec):
        start = v1.trainable_variables()[0].assign(1.0)
        return v1.train.Scaffold(init_fn=lambda _, session: session.run(start))

    model_fn = line_with(scaffold=scaffold, **{f"{name}_hooks": hooks(name) for name in seen})
    estimator = eh.Estimator(model_fn, tmp_path).train(line_input(2))
    estimator.evaluate(line_input(3))
    list(estimator.predict(line_input(4)))
    assert estimator.get_variable_value("w") == pytest.approx(2 - 0.9**2)
    assert [len(values) for values in seen.values()] == [2, 2, 3, 4]


def test_steps_loss_and_speed_are_logged_and_summarized(tmp_path, caplog):
    config = eh.RunConfig(save_summary_steps=2, log_step_count_steps=2)
    with caplog.at_level("INFO", "tensorflow"):
        eh.Estimator(line_model, tmp_path, config).train(line_input(5))
    expected = {step: programs.line_loss(step - 1) for step in (1, 3, 5)}
    assert programs.scalars(tmp_path, "loss") == pytest.approx(expected)
    assert programs.scalars(tmp_path, "global_step/sec")
    assert "loss = 20.0, step = " in caplog.text
    assert "global_step/sec: " in caplog.text


def test_a_deleted_model_dir_can_be_used_again(estimator, tmp_path):
    estimator.train(line_input(3)).evaluate(line_input(1))
    shutil.rmtree(tmp_path)
    estimator.train(line_input(1)).evaluate(line_input(1))
    assert programs.scalars(tmp_path, "loss") == {1: 20}
    assert programs.scalars(tmp_path / "eval", "loss") == {1: pytest.approx(16.2)}


@pytest.mark.parametrize("kind", ["directory", "saved_model", "settings"])
def test_warm_start_gives_the_first_weights_only(trained, tmp_path, kind):
    shutil.copytree(trained.model_dir, source := tmp_path / "source")
    start = {
        "directory": lambda: source,
        "saved_model": lambda: trained.export_saved_model(source, line_receiver),
        "settings": lambda: eh.WarmStartSettings(source / "model.ckpt-3", ["w"]),
    }[kind]()
    estimator = eh.Estimator(line_model, tmp_path / "model", warm_start_from=start)
    assert estimator.evaluate(line_input(1))["loss"] == pytest.approx(programs.line_loss(3))
    exported = estimator.export_saved_model(tmp_path / "export", line_receiver)
    assert programs.serve(exported, x=[[1.0]])["y"] == pytest.approx(line_weight(3))
    estimator.train(line_input(1))
    shutil.rmtree(source)
    estimator.train(line_input(1))
    assert programs.variables(estimator) == {"global_step": 2, "w": pytest.approx(line_weight(5))}


def test_an_export_carries_its_tables_and_assets(tmp_path):
    (vocabulary := tmp_path / "words.txt").write_text("one\nthree\n")

    def model_fn(features, labels, mode):
        lines = tf.lookup.TextFileIndex
        words = tf.lookup.TextFileInitializer(
            str(vocabulary), tf.string, lines.WHOLE_LINE, tf.int64, lines.LINE_NUMBER
        )
        ids = v1.lookup.StaticHashTable(words, -1).lookup(features["word"])
        return line_model({"x": 2 * tf.cast(ids, tf.float32) + 1}, labels, mode)

    estimator = eh.Estimator(model_fn, tmp_path / "model")
    estimator.train(lambda: ({"word": tf.constant([["one"], ["three"]])}, programs.Y), steps=1)
    receiver = eh.export.build_raw_serving_input_receiver_fn({"word": tf.constant([[""]])})
    extra = {"notes/words.txt": vocabulary}
    first = estimator.export_saved_model(tmp_path / "export", receiver, extra)
    second = estimator.export_savedmodel(tmp_path / "export", receiver, as_text=True)
    vocabulary.unlink()
    assert programs.serve(first, word=[["three"]])["y"] == pytest.approx(0.6)
    assert os.path.exists(first + b"/assets.extra/notes/words.txt")
    assert os.path.exists(second + b"/saved_model.pbtxt")
    assert second > first


def test_an_export_appears_whole_or_not_at_all(trained, tmp_path):
    def receiver_fn():
        assert not any(name.isdecimal() for name in os.listdir(tmp_path))
        return line_receiver()

    with pytest.raises(tf.errors.NotFoundError):
        trained.export_saved_model(tmp_path, receiver_fn, {"copied last": "no such file"})
    assert os.listdir(tmp_path) == []


def test_add_metrics(trained):
    def metric_fn(labels, predictions):
        metric = tf.keras.metrics.MeanAbsoluteError()
        metric.update_state(labels, predictions)
        return {"mae": metric}

    results = eh.add_metrics(trained, metric_fn).evaluate(line_input(2))
    assert results.pop("mae") == pytest.approx(2 * (2 - line_weight(3)))
    assert results == trained.evaluate(line_input(2))


def test_towers_end_where_one_device_does(tmp_path):
    def model_fn(features, labels, mode):
        layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        optimizer = tf.keras.optimizers.SGD(programs.RATE)
        head = eh.RegressionHead()
        return head.create_estimator_spec(features, mode, layer(features["x"]), labels, optimizer)

    towers = eh.replicate_model_fn(model_fn, devices=["/cpu:0", "/cpu:1"])
    eh.Estimator(towers, tmp_path).train(line_input(2))
    eh.Estimator(model_fn, tmp_path).train(line_input(1))
    exported = eh.Estimator(towers, tmp_path).export_saved_model(tmp_path / "out", line_receiver)
    assert programs.serve(exported, x=[[1.0]])["predictions"] == pytest.approx(line_weight(3))


@pytest.mark.tf_keras
def test_no_graph_outlives_its_call(tmp_path):
    graphs, optimizer = [], tf.keras.optimizers.Adam()

    def model_fn(features, labels, mode):
        graphs.append(weakref.ref(v1.get_default_graph()))
        x = tf.keras.layers.BatchNormalization()(features["x"], training=mode == "train")
        return eh.RegressionHead().create_estimator_spec(features, mode, x, labels, optimizer)

    estimator = eh.Estimator(model_fn, tmp_path)
    for _ in range(4):
        estimator.train(line_input(1)).evaluate(line_input(1))
    next(estimator.predict(line_input()))
    for _ in range(3):
        gc.collect()
    assert len(graphs) == 9
    assert [index for index, graph in enumerate(graphs) if graph() is not None] == []


def run_with(estimator, **fields):
    return eh.Estimator(line_with(**fields), estimator.model_dir)


BAD_CALLS = {
    "steps or max_steps": lambda e: e.train(line_input(), steps=1, max_steps=9),
    "steps must be a number that is at least 1, got 0": lambda e: e.evaluate(line_input(), 0),
    "input_fn must be a function": lambda e: e.train(line_input()()),
    "input_fn may ask for .* 'size'": lambda e: e.train(lambda size: None),
    r"features or \(features, labels\)": lambda e: e.train(lambda: (1, 2, 3)),
    "SessionRunHook": lambda e: e.train(line_input(), [print]),
    "CheckpointSaverListeners": lambda e: e.train(line_input(), saving_listeners=[print]),
    "at least one batch": lambda e: e.evaluate(line_input(0)),
    r"predict_keys .* \['y', 'x'\], got \['z'\]": lambda e: next(e.predict(line_input(), ["z"])),
    "share a batch size": lambda e: next(
        run_with(e, predictions=lambda _: {"a": tf.ones(2), "b": tf.ones(3)}).predict(line_input())
    ),
    r"leave \['loss'\]": lambda e: run_with(
        e, eval_metric_ops=lambda spec: {"loss": v1.metrics.mean(spec.loss)}
    ).evaluate(line_input()),
    "experimental_mode": lambda e: e.export_saved_model(
        "", line_receiver, experimental_mode="eval"
    ),
    "ServingInputReceiver": lambda e: e.export_saved_model(e.model_dir, lambda: {}),
    "must return an EstimatorSpec": lambda e: eh.Estimator(lambda features, labels: 1).train(
        line_input()
    ),
    "model_fn must take features": lambda e: eh.Estimator(lambda labels: None),
    "model_fn must take params": lambda e: eh.Estimator(line_model, params={"a": 1}),
    "model_dir must be one path": lambda e: eh.Estimator(line_model, "a", eh.RunConfig("b")),
    "config must be a RunConfig": lambda e: eh.Estimator(line_model, config={"a": 1}),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls_are_explained(trained, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_CALLS[message](trained)
