"""`tf.summary` in a `model_fn`."""

import pytest
import tensorflow as tf

from tests.graphs import v1
from tests.keras_graph import harness
from tests.keras_graph.harness import case_a, ones, unit


def summarized(write):
    def body(x):
        write(tf.reduce_mean(logits := unit()(x)), v1.train.get_global_step())
        return logits

    return case_a(lambda: body)


def written(directory, tag="logit"):
    return [
        (float(tf.make_ndarray(value.tensor)), value.metadata.plugin_data.plugin_name)
        for file in directory.glob("events.*")
        for event in v1.train.summary_iterator(str(file))
        for value in event.summary.value
        if value.tag == tag
    ]


def scalars(*values):
    return [(pytest.approx(value), "scalars") for value in values]


@pytest.mark.parametrize("runner", harness.RUNNERS)
def test_a_scalar_reaches_tensorboard(runner, tmp_path):
    model_fn = summarized(lambda value, _: tf.summary.scalar("logit", value))
    runner(model_fn, tmp_path, save_summary_steps=1).train(ones, steps=3)
    values = [value for value, _ in written(tmp_path)]
    assert values == pytest.approx([1, 0.8, 0.64])
    assert written(tmp_path)[0][1] == "scalars"


def test_record_if_is_obeyed(tmp_path):
    def write(value, step):
        with tf.summary.record_if(value < 0.9):
            tf.summary.scalar("logit", value, step)

    harness.NATIVE(summarized(write), tmp_path, save_summary_steps=1).train(ones, steps=2)
    assert written(tmp_path) == scalars(0.8)


@pytest.mark.parametrize("runner", harness.RUNNERS)
def test_a_writer_of_the_programs_own_is_opened_and_fed(runner, tmp_path):
    def write(value, step):
        with tf.summary.create_file_writer(str(tmp_path / "own")).as_default():
            tf.summary.scalar("logit", value, step)

    runner(summarized(write), tmp_path).train(ones, steps=2)
    assert written(tmp_path / "own") == scalars(1, 0.8)


def test_one_inside_a_branch_gets_a_warning(tmp_path):
    def write(value, _):
        tf.cond(value > 0, lambda: tf.summary.scalar("logit", value), lambda: False)

    with pytest.warns(match="'logit' is not written"):
        harness.NATIVE(summarized(write), tmp_path).train(ones, steps=1)
