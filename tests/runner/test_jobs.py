"""`train_and_evaluate` in one process, with exporters and early stopping."""

import functools
import json
import os

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.export.atomic import versions
from estimator_heads.runner import events
from tests.runner import programs
from tests.runner.programs import line_input, line_loss, line_model, line_receiver, line_weight, v1

stopping = eh.early_stopping
EACH_STEP = {"run_every_secs": None, "run_every_steps": 1}


@pytest.fixture
def estimator(tmp_path):
    return eh.Estimator(line_model, tmp_path, eh.RunConfig(save_checkpoints_steps=2))


def exported_weights(directory):
    return [programs.serve(path, x=[[1.0]])["y"].item() for path in versions(directory)]


def record(directory, losses):
    with tf.Graph().as_default():
        for step, loss in losses.items():
            results = {"loss": np.float32(loss), "global_step": step}
            events.write_results(str(directory), results, None)


def test_every_checkpoint_is_evaluated_and_exported(estimator, tmp_path):
    exporters = [
        eh.LatestExporter("latest", line_receiver, exports_to_keep=2),
        eh.FinalExporter("final", line_receiver),
    ]
    specs = (
        eh.TrainSpec(line_input(), 5),
        eh.EvalSpec(line_input(), 1, exporters=exporters, throttle_secs=0),
    )
    results, exports = eh.train_and_evaluate(estimator, *specs)
    assert results["loss"] == pytest.approx(line_loss(5))
    assert os.fsdecode(exports[1]) == versions(tmp_path / "export/final")[0]
    losses = programs.scalars(tmp_path / "eval", "loss")
    assert losses == pytest.approx({step: line_loss(step) for step in (2, 4, 5)})
    latest = exported_weights(tmp_path / "export/latest")
    assert latest == pytest.approx([line_weight(4), line_weight(5)])
    assert exported_weights(tmp_path / "export/final") == latest[1:]
    assert eh.train_and_evaluate(estimator, *specs) == (None, None)


def test_throttling_never_skips_the_last_checkpoint(estimator, tmp_path):
    eh.train_and_evaluate(estimator, eh.TrainSpec(line_input(7)), eh.EvalSpec(line_input(), 1))
    assert list(programs.scalars(tmp_path / "eval", "loss")) == [2, 7]


@pytest.mark.parametrize("batches", [2, 3])
def test_the_final_export_is_made_when_training_ends_early(estimator, tmp_path, batches):
    exporter = eh.FinalExporter("final", line_receiver)
    eval_spec = eh.EvalSpec(line_input(), 1, exporters=exporter, throttle_secs=0)
    _, exports = eh.train_and_evaluate(estimator, eh.TrainSpec(line_input(batches), 99), eval_spec)
    assert exports[0] is not None
    assert exported_weights(tmp_path / "export/final") == pytest.approx([line_weight(batches)])


@pytest.mark.parametrize("name", [None, "held_out"])
def test_the_best_export_survives_a_restart(estimator, tmp_path, name):
    def held_out():  # Closest to the weight after step 4.
        return {"x": tf.ones([1, 1])}, tf.constant([[line_weight(4)]])

    for max_steps in (6, 8):
        exporter = eh.BestExporter("best", line_receiver)
        eval_spec = eh.EvalSpec(held_out, 1, name, exporters=exporter, throttle_secs=0)
        eh.train_and_evaluate(estimator, eh.TrainSpec(line_input(), max_steps), eval_spec)
    expected = [line_weight(2), line_weight(4)]
    assert exported_weights(tmp_path / "export/best") == pytest.approx(expected)


def test_a_compare_fn_reads_an_array_metric_after_a_restart(tmp_path):
    def metrics(spec):
        return {"rows": v1.metrics.mean_tensor(spec.predictions)} if spec.mode == "eval" else {}

    def is_closer(best, current):  # Other names than `tf.estimator`'s are filled in order.
        return abs(current["rows"][0, 0] - line_weight(2)) < abs(
            best["rows"][0, 0] - line_weight(2)
        )

    estimator = eh.Estimator(programs.line_with(eval_metric_ops=metrics), tmp_path)
    for max_steps in (1, 2, 3):
        exporter = eh.BestExporter("best", line_receiver, compare_fn=is_closer)
        eval_spec = eh.EvalSpec(line_input(), 1, exporters=exporter)
        eh.train_and_evaluate(estimator, eh.TrainSpec(line_input(), max_steps), eval_spec)
    expected = [line_weight(1), line_weight(2)]
    assert exported_weights(tmp_path / "export/best") == pytest.approx(expected)


@pytest.mark.parametrize("job", ["worker", "chief"])
def test_a_lone_task_says_that_it_will_not_evaluate(tmp_path, monkeypatch, job):
    tf_config = {"cluster": {job: ["127.0.0.1:1"]}, "task": {"type": job, "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(tf_config))
    estimator = eh.Estimator(line_model, tmp_path)
    with pytest.warns(RuntimeWarning, match="neither evaluate nor export"):
        eh.train_and_evaluate(estimator, eh.TrainSpec(line_input(), 2), eh.EvalSpec(line_input()))
    assert estimator.get_variable_value("global_step") == 2


@pytest.mark.parametrize("name", [None, "held_out"])
def test_early_stopping_ends_a_job(estimator, name):
    record(estimator.eval_dir("another"), {1: 0})
    hook = stopping.stop_if_lower_hook(estimator, "loss", line_loss(3), **EACH_STEP)
    specs = (
        eh.TrainSpec(line_input(), 99, [hook]),
        eh.EvalSpec(line_input(), 1, name, throttle_secs=0),
    )
    assert eh.train_and_evaluate(estimator, *specs)[0]["global_step"] == 4


@pytest.mark.parametrize(
    ("make_hook", "limit", "min_steps", "stops"),
    [
        (stopping.stop_if_higher_hook, 4.5, 0, True),
        (stopping.stop_if_higher_hook, 4.5, 20, False),
        (stopping.stop_if_lower_hook, 1.0, 0, False),
        (stopping.stop_if_no_decrease_hook, 20, 0, True),
        (stopping.stop_if_no_decrease_hook, 21, 0, False),
        (stopping.stop_if_no_increase_hook, 30, 0, True),
        (stopping.stop_if_no_increase_hook, 30, 20, False),
    ],
)
def test_stopping_rules(estimator, tmp_path, make_hook, limit, min_steps, stops):
    record(tmp_path / "other", {0: np.nan, 10: 5, 20: 1, 30: 2, 40: 1})
    (tmp_path / "other/events.out.tfevents.cut").write_bytes(b"half an event")
    hook = make_hook(estimator, "loss", limit, tmp_path / "other", min_steps, **EACH_STEP)
    estimator.train(line_input(2), [hook])
    assert estimator.get_variable_value("global_step") == (1 if stops else 2)


def test_a_misspelt_metric_is_an_error_not_an_endless_run(estimator):
    record(estimator.eval_dir(), {1: 1})
    with pytest.raises(ValueError, match=r"\['global_step', 'loss'\], got 'los'"):
        estimator.train(line_input(), [stopping.stop_if_lower_hook(estimator, "los", 0)])


def test_metrics_may_be_arrays_or_summaries(tmp_path):
    def metrics(spec):
        summary = v1.summary.scalar("seven", 7.0, collections=[])
        rows = v1.metrics.mean_tensor(spec.predictions + 1)
        return {"rows": rows, "summary": (summary, summary), "text": (tf.constant("hi"),) * 2}

    estimator = eh.Estimator(programs.line_with(eval_metric_ops=metrics), tmp_path)
    results = estimator.train(line_input(1)).evaluate(line_input(1))
    np.testing.assert_allclose(results["rows"], [[1.2], [1.6]], rtol=1e-6)
    assert programs.scalars(tmp_path / "eval", "summary/0") == {1: 7}


BAD_SPECS = {
    "max_steps": lambda: eh.TrainSpec(line_input(), 0),
    "throttle_secs": lambda: eh.EvalSpec(line_input(), throttle_secs=-1),
    "must be Exporters": lambda: eh.EvalSpec(line_input(), exporters=[print]),
    "own name": lambda: eh.EvalSpec(
        line_input(), exporters=[eh.FinalExporter("a", line_receiver)] * 2
    ),
    "serving_input_receiver_fn": eh.BestExporter,
    "exports_to_keep": lambda: eh.LatestExporter("a", line_receiver, exports_to_keep=0),
    "run_every_secs": lambda: stopping.make_early_stopping_hook(None, bool, run_every_steps=1),
    "a TrainSpec and an EvalSpec": lambda: eh.train_and_evaluate(None, line_input(), line_input()),
}


@pytest.mark.parametrize("message", BAD_SPECS)
def test_bad_specs_are_explained(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_SPECS[message]()


def test_habits_of_old_programs(tmp_path):
    """A bound `params`, a fraction of steps, and a subclass with its own names and signatures."""

    class Mine(eh.Estimator):
        def __init__(self):
            super().__init__(functools.partial(self._model, params={"gain": 0.0}), tmp_path)

        def _model(self, features, labels, mode, params):
            return programs.line_model({"x": features["x"] * params["gain"]}, labels, mode)

        def evaluate(self, input_fn, **options):
            return super().evaluate(input_fn, **options)

    endless = programs.line_input()
    results, _ = eh.train_and_evaluate(Mine(), eh.TrainSpec(endless, 2), eh.EvalSpec(endless, 2.5))
    assert results["loss"] == 20
