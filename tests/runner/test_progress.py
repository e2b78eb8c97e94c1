"""The bar on a terminal, and the log lines elsewhere."""

import io
import logging
import re
import sys

import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.runner import progress
from tests.graphs import v1


def model_fn(features, labels, mode):
    logits, optimizer = features * v1.get_variable("w", []), v1.train.GradientDescentOptimizer(0.1)
    return eh.RegressionHead().create_estimator_spec({}, mode, logits, labels, optimizer)


def five_batches():
    return tf.data.Dataset.from_tensors(([[1.0]], [2.0])).repeat(5)


def of_unknown_length():
    return five_batches().filter(lambda *_: True)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def at_every_step(monkeypatch):
    for name in ("QUIET_SECONDS", "BAR_SECONDS", "LOG_SECONDS"):
        monkeypatch.setattr(progress, name, 0)


def drawn(monkeypatch, work):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal := Terminal())
        patch.setenv("COLUMNS", "120")
        work()
    lines = terminal.getvalue().replace("\x1b[K", "").split("\r")[1:]
    # Whatever the program prints next must not join a bar's line.
    assert all(line.endswith(("\n", "\x1b[999C ")) for line in lines)
    return [line.removesuffix("\x1b[999C ") for line in lines]


def test_bars_run_to_the_nearest_limit(at_every_step, monkeypatch, tmp_path):
    estimator = eh.Estimator(model_fn, tmp_path)
    for work, first, last in [
        (lambda: estimator.train(five_batches, max_steps=4), r"Training \[#{5}\.{15}\] 1/4", 4),
        (lambda: estimator.train(five_batches, steps=100), r"Training \[#{4}\.{16}\] 5/9", 9),
        (lambda: estimator.evaluate(five_batches, steps=2), r"Evaluating \S+ 1/2", 2),
        (lambda: list(estimator.predict(five_batches)), r"Predicting \S+ 1/5", 5),
    ]:
        lines = drawn(monkeypatch, work)
        loss = r"loss \S+, " * first.startswith("Training")
        assert re.fullmatch(rf"{first} steps, {loss}\S+ steps/s, \d:\d\d:\d\d left", lines[0])
        assert re.fullmatch(rf"\w+ \[#+\] {last}/{last} steps, .*, done in \S+\n", lines[-1])
    lines = drawn(monkeypatch, lambda: estimator.evaluate(of_unknown_length))
    assert re.fullmatch(r"Evaluating 2 steps, \S+ steps/s", lines[1])


def test_it_can_be_turned_off(at_every_step, monkeypatch, tmp_path):
    estimator = eh.Estimator(model_fn, tmp_path, eh.RunConfig(log_step_count_steps=None))
    assert drawn(monkeypatch, lambda: estimator.train(five_batches)) == []


@pytest.mark.parametrize(("level", "lines"), [(logging.NOTSET, 6), (logging.WARNING, 0)])
def test_a_log_gets_lines_unless_a_level_hides_them(at_every_step, caplog, tmp_path, level, lines):
    caplog.set_level(level, "tensorflow")
    caplog.handler.setLevel(logging.NOTSET)
    eh.Estimator(model_fn, tmp_path).train(five_batches)
    logged = [each.message for each in caplog.records if each.name == "tensorflow.progress"]
    assert len(logged) == lines
    assert all(re.match(r"Training: \d/5 steps, ", line) for line in logged)


def test_a_job_shows_each_evaluations_main_figures(tmp_path, monkeypatch):
    lines = []
    monkeypatch.setattr(progress, "_log", lines.append)
    columns = [tf.feature_column.numeric_column("x")]
    estimator = eh.LinearClassifier(columns, tmp_path, slices={"x": [1]}, intervals=True)
    input_fn = lambda: ({"x": tf.constant([0, 1])}, tf.constant([0, 1]))  # noqa: E731
    eh.train_and_evaluate(estimator, eh.TrainSpec(input_fn, 2), eh.EvalSpec(input_fn, 1))
    assert re.fullmatch(r"Evaluated at step 2: loss \S+, accuracy .*, auc 1, .*recall 1", lines[0])
    assert not re.search("=|low|label/mean", lines[0])
