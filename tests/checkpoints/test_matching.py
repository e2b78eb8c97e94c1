"""A checkpoint that does not fit gets a short error, and state that is not finite is not saved."""

import shutil
import traceback

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.checkpoints import matching
from tests.runner import programs
from tests.runner.programs import line_input, v1
from tests.training.models import batched, compiled, data, keras, two_heads


def network(*widths, optimizer=tf.keras.optimizers.Adam):
    def model_fn(features, labels, mode):
        x = features["x"]
        for width in widths:
            x = tf.keras.layers.Dense(width)(x)
        logits = tf.reduce_sum(x, 1, keepdims=True)
        return eh.RegressionHead().create_estimator_spec({}, mode, logits, labels, optimizer())

    return model_fn


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return eh.Estimator(network(4), tmp_path_factory.mktemp("run")).train(line_input(1)).model_dir


CALLS = {
    "train": lambda estimator: estimator.train(line_input(1)),
    "evaluate": lambda estimator: estimator.evaluate(line_input(1)),
    "export": lambda e: e.export_saved_model(f"{e.model_dir}/export", programs.line_receiver),
}


@pytest.mark.tf_keras
@pytest.mark.parametrize("call", CALLS)
def test_a_reshaped_variable_is_named_with_both_shapes(trained, call):
    expected = r"dense/kernel is float32 \[1, 4\] there, and float32 \[1, 512\] in the model"
    with pytest.raises(tf.errors.InvalidArgumentError, match=expected):
        CALLS[call](eh.Estimator(network(512), trained))


def test_missing_variables_get_one_short_error(trained):
    with pytest.raises(tf.errors.NotFoundError, match="dense_1/kernel is missing") as raised:
        eh.Estimator(network(*[4] * 8), trained).evaluate(line_input(1))
    assert isinstance(raised.value, ValueError)
    assert "and 2 more" in str(raised.value)
    assert len("".join(traceback.format_exception(raised.value)).splitlines()) < 80


def test_another_optimizers_slots_are_not_taken(trained):
    with pytest.raises(ValueError, match="is missing"):
        CALLS["train"](eh.Estimator(network(4, optimizer=tf.keras.optimizers.Lion), trained))


def test_slices_of_a_variable_are_compared_as_a_whole(tmp_path):
    def model_of(rows, shards):
        def model_fn(features, labels, mode):
            v1.get_variable("table", [rows, 2], partitioner=v1.fixed_size_partitioner(shards))
            return programs.line_model(features, labels, mode)

        return eh.Estimator(model_fn, tmp_path)

    model_of(6, 2).train(line_input(1))
    assert model_of(6, 3).evaluate(line_input(1))["global_step"] == 1
    with pytest.raises(ValueError, match=r"table is float32 \[6, 2\] there, and float32 \[7, 2\]"):
        model_of(7, 2).evaluate(line_input(1))


def test_slots_that_are_saved_slice_by_slice_are_whole(tmp_path):
    def model_fn(features, labels, mode):
        with v1.variable_scope("linear"):
            table = v1.get_variable("table", [6, 2], partitioner=v1.fixed_size_partitioner(2))
            loss = tf.reduce_sum(tf.square(table))
            step = v1.train.AdagradOptimizer(0.1).minimize(loss, v1.train.get_global_step())
        return eh.EstimatorSpec(mode, loss=loss, train_op=step)

    eh.Estimator(model_fn, tmp_path / "old").train(line_input(), steps=1)
    estimator = eh.Estimator(model_fn, shutil.move(tmp_path / "old", tmp_path / "new"))
    assert "linear/table/part_1/Adagrad" in estimator.get_variable_names()
    assert estimator.train(line_input(), steps=1).evaluate(line_input(), 1)["global_step"] == 2


def test_names_that_share_a_pattern_are_paired_by_number_or_not_at_all():
    patterns = {name: [r".*/p(_\d+)?"] for name in ("p", "p_1")}
    found = matching.find_renamed({"p", "p_1"}, {"t_1/p", "t/p"}, patterns)
    assert found == {"p": "t/p", "p_1": "t_1/p"}
    assert matching.find_renamed({"p"}, {"t_1/p", "t/p"}, patterns) == {}


def body_of(width):
    layers = [keras.layers.BatchNormalization(), keras.layers.Dense(width, name="hidden")]
    return keras.Sequential([keras.Input([3]), *layers, keras.layers.Dense(2)])


def test_the_loop_lists_what_does_not_fit(tmp_path):
    eh.training.Checkpoints(compiled(body_of(4), two_heads()), tmp_path).save()
    with pytest.raises(ValueError, match=r"hidden/kernel .* \[3, 4\] there, and .* \[3, 512\]"):
        eh.training.Checkpoints(compiled(body_of(512), two_heads()), tmp_path)


@pytest.mark.tf_keras
def test_an_infinite_moving_variance_replaces_no_checkpoint(tmp_path):
    def model_fn(features, labels, mode):
        tf.keras.layers.BatchNormalization()(features, training=True)
        return programs.line_model({"x": tf.sign(features)}, 1.0, mode)

    batches = np.float32([[[1], [2]], [[1], [1e20]], [[1], [2]]])
    config = eh.RunConfig(save_checkpoints_steps=1, keep_checkpoint_max=1)
    estimator = eh.Estimator(model_fn, tmp_path, config)
    with pytest.raises(v1.train.NanLossDuringTrainingError, match=r"Step 2 .*moving_variance"):
        estimator.train(lambda: tf.data.Dataset.from_tensor_slices(batches))
    assert estimator.get_variable_value("global_step") == 1


@pytest.mark.parametrize("where", ["weight", "slot"])
def test_the_loop_saves_no_infinity(tmp_path, where):
    model = compiled(body_of(4), two_heads(), keras.optimizers.Adam())
    checkpoints = eh.training.Checkpoints(model, tmp_path, keep=1)
    eh.training.train_epoch(model, batched(data(8), 8), checkpoints=checkpoints, verbose=False)
    variable = (model.weights if where == "weight" else model.optimizer.variables)[-1]
    variable.assign(np.full(variable.shape, np.inf, np.float32))
    with pytest.raises(FloatingPointError, match="nothing was saved"):
        checkpoints.save()
    assert [path.name for path in tmp_path.glob("*.index")] == ["ckpt-1.index"]


@pytest.mark.tf_keras
def test_an_optimizer_needs_no_state_outside_training(tmp_path):
    eh.Estimator(network(4, optimizer=v1.train.AdamOptimizer), tmp_path).train(line_input(1))
    assert eh.Estimator(network(4), tmp_path).evaluate(line_input(1))["global_step"] == 1


def test_a_running_metric_may_become_nan(tmp_path):
    def model_fn(features, labels, mode):
        v1.summary.scalar("mean", tf.keras.metrics.Mean()(features["x"] * np.nan))
        return programs.line_model(features, labels, mode)

    assert (
        eh.Estimator(model_fn, tmp_path).train(line_input(2)).get_variable_value("global_step") == 2
    )


@pytest.mark.keras_3
def test_a_warm_start_finds_weights_under_the_names_of_keras_2(trained, tmp_path):
    def model_fn(features, labels, mode):
        body = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(4)])
        logits = tf.reduce_sum(body(features["x"]), 1, keepdims=True)
        return eh.RegressionHead().create_estimator_spec({}, mode, logits, labels)

    found = eh.Estimator(model_fn, tmp_path, warm_start_from=trained).evaluate(line_input(1))
    assert found["loss"] == eh.Estimator(network(4), trained).evaluate(line_input(1))["loss"]
