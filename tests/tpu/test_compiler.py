"""Programs through the TPU compiler, or without it through JAX's compiler for the CPU."""

import functools
import os
import sys

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.metrics import accumulator
from estimator_heads.tpu import compiler
from tests.graphs import v1
from tests.heads.catalog import CASES, every_metric
from tests.tpu import programs

pytestmark = [pytest.mark.jax, pytest.mark.slow]
CHIPS = os.environ.get("TPU_CHIPS", "cpu").split()
every_chip = pytest.mark.parametrize("chip", CHIPS)


@pytest.fixture(autouse=True)
def with_a_compiler(monkeypatch):
    """`make test-tpu` names a Python with libtpu. Without that, this one's JAX stands in."""
    name = compiler.PYTHON_VARIABLE
    monkeypatch.setenv(name, os.environ.get(name, sys.executable))


def steps_of(case):
    options = {} if case.id == "multi_head" else {"extra_metrics": every_metric(case)}
    smoothing = (
        {"label_smoothing": 0.1}
        if case.classes and case.id not in ("multi_head", "sampled")
        else {}
    )
    batch = tf.nest.map_structure(tf.constant, tuple(case.sample(128)))

    def gradient(head, features, logits, labels):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            loss = head.loss(labels=labels, logits=logits, features=features)
        return loss, tape.gradient(loss, logits)

    def update(head):
        metrics = head.metrics()
        return lambda *batch: head.update_metrics(metrics, *batch) and None

    steps = {
        "loss": functools.partial(gradient, case.make()),
        "smoothed loss": functools.partial(gradient, case.make(**smoothing)),
        "update": update(case.make()),
        "update of every metric": update(case.make(**options)),
        "predictions": lambda _, logits, __: list(case.make().predictions(logits).values()),
    }
    return {f"{case.id}: {name}": compiler.lowered(step, *batch) for name, step in steps.items()}


def head_model_step():
    body = tf.keras.Sequential([tf.keras.Input([2]), tf.keras.layers.Dense(3)])
    model = eh.training.HeadModel(body, eh.MultiClassHead(3))
    model.compile("adam")
    batch = tf.constant(programs.X), tf.zeros([len(programs.X)], tf.int32)
    model.train_step(batch)  # This makes the optimizer's slots.
    return compiler.lowered(lambda x, y: model.train_step((x, y)) and None, *batch)


@functools.cache
def lowered():
    """With float32 totals, as under `TPUStrategy`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(accumulator.Accumulator.__init__, "__defaults__", (True,))
        heads = {name: hlo for case in CASES for name, hlo in steps_of(case).items()}
        return heads | {"HeadModel": head_model_step()}


@every_chip
def test_every_step_compiles_and_only_histograms_are_scattered(chip):
    outcomes = compiler.compile_for(chip, lowered())
    assert {name: each.error for name, each in outcomes.items() if each.error} == {}
    assert all(each.peak > 0 for each in outcomes.values())
    scattering = {name for name, each in outcomes.items() if each.scatters and "every" not in name}
    with_auc = ("binary", "multi_label", "multi_task", "multi_head")
    assert scattering == {f"{name}: update" for name in with_auc}


@pytest.fixture
def check(monkeypatch):
    """`check_tpu` for a v5e."""
    if "v5e" not in CHIPS:
        compile_for = compiler.compile_for
        monkeypatch.setattr(compiler, "compile_for", lambda _, hlo: compile_for("cpu", hlo))
    return functools.partial(eh.check_tpu, compile_for="v5e")


def network(width, hidden=lambda x: x):
    def model_fn(features, labels, mode):
        x = tf.keras.layers.Dense(width, "relu")(features["x"])
        logits = tf.keras.layers.Dense(1)(hidden(x))
        optimizer = tf.keras.optimizers.Adam()
        return eh.RegressionHead().create_tpu_estimator_spec({}, mode, logits, labels, optimizer)

    return model_fn


def test_a_model_that_fits_gets_its_peak_memory(check):
    report = check(network(100_000), programs.input_fn)
    assert report.ok, report
    weights = 4 * 400_001
    assert report.peak_bytes["train"] > 3 * weights > report.peak_bytes["infer"] / 100 > 0
    assert "GiB of a v5e's 16 GiB" in str(report)


def test_a_batch_that_does_not_fit_is_found(check):
    def attending(x):  # 65,536 rows on a core see each other, in a matrix of 16 GiB.
        return tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) @ x

    options = {"modes": ["train"], "batch_size": 2 * 65_536}
    (finding,) = check(network(128, attending), programs.input_fn, **options)["train"]
    assert finding.kind == "out-of-memory"


def test_variables_that_do_not_fit_are_found_without_being_made(check):
    def huge(x):
        return x * v1.get_variable("table", [100_000, 100_000])[0, 0]

    (finding,) = check(network(1, huge), programs.input_fn, modes=["eval"])["eval"]
    assert (finding.kind, finding.where) == (
        "out-of-memory",
        "the variables alone take 37.3 GiB of a v5e's 16 GiB",
    )


def test_the_compilers_errors_are_reported(check):
    def sized_by_the_data(x):
        return x + tf.reduce_sum(tf.random.uniform([tf.cast(x[0, 0], np.int32)]))

    (finding,) = check(network(1, sized_by_the_data), programs.input_fn, modes=["eval"])["eval"]
    assert finding.kind == "compile-error"
