"""The real `tf.estimator` 2.15 as the oracle."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests.runner import programs
from tests.runner.programs import v1
from tests.stacks import child_environment

pytestmark = [pytest.mark.estimator, pytest.mark.filterwarnings("ignore:.*tf.layers")]
CLOSE = {"rel": 1e-5, "abs": 1e-6}


def input_fn():
    x = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
    labels = np.array(["a", "b", "c"])[x.argmax(1)]
    return tf.data.Dataset.from_tensor_slices(({"x": x}, labels)).shuffle(40).batch(8)


def model_fn(features, labels, mode):
    """None of its shuffle, initializers and dropout has a seed of its own."""
    hidden = v1.layers.dense(features["x"], 5, tf.tanh)
    hidden = v1.layers.dropout(hidden, 0.3, training=mode == "train")
    logits = v1.layers.dense(v1.layers.batch_normalization(hidden, training=mode == "train"), 3)
    v1.summary.histogram("logits", logits)
    return tf.estimator.MultiClassHead(3, label_vocabulary=["a", "b", "c"]).create_estimator_spec(
        features,
        mode,
        logits,
        labels,
        train_op_fn=lambda loss: v1.train.AdamOptimizer(0.1).minimize(
            loss, v1.train.get_global_step()
        ),
        update_ops=v1.get_collection(v1.GraphKeys.UPDATE_OPS),
    )


def run(library, directory):
    tf.keras.utils.set_random_seed(7)  # Once any test has called this, Keras draws on its state.
    config = library.RunConfig(str(directory), 7, 2, 3, keep_checkpoint_max=3)
    estimator = library.Estimator(model_fn, config=config).train(input_fn, steps=4)
    receiver_fn = tf.estimator.export.build_parsing_serving_input_receiver_fn(
        {"x": tf.io.FixedLenFeature([3], tf.float32)}
    )
    exporter = library.LatestExporter("latest", receiver_fn)
    eval_spec = library.EvalSpec(input_fn, None, "held_out", None, exporter, throttle_secs=0)
    metrics, exports = library.train_and_evaluate(estimator, library.TrainSpec(input_fn), eval_spec)
    with v1.Session(graph=tf.Graph()) as session:
        signatures = v1.saved_model.load(session, ["serve"], exports[0].decode()).signature_def
    files = [str(path.relative_to(directory)) for path in directory.rglob("*")]
    return {
        "variables": programs.variables(estimator),
        "metrics": metrics,
        "predictions": list(estimator.predict(input_fn)),
        "signatures": dict(signatures),
        "files": sorted(re.sub(r"\d{10}", "TIME", file) for file in files),
        "training losses": programs.scalars(directory, "loss"),
        "evaluation losses": programs.scalars(directory / "eval_held_out", "loss"),
    }


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return [run(library, tmp_path_factory.mktemp("run")) for library in (eh, tf.estimator)]


@pytest.mark.parametrize("part", ["variables", "metrics", "training losses", "evaluation losses"])
def test_a_seeded_program_gives_the_same_numbers(outcomes, part):
    ours, theirs = (outcome[part] for outcome in outcomes)
    assert theirs
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():
        assert ours[key] == pytest.approx(value, **CLOSE), key
        assert type(ours[key]) is type(value)


@pytest.mark.parametrize("part", ["predictions", "signatures", "files"])
def test_a_seeded_program_gives_the_same_outputs(outcomes, part):
    ours, theirs = (outcome[part] for outcome in outcomes)
    assert theirs
    np.testing.assert_equal(ours, theirs)


def test_the_real_run_config_is_accepted(tmp_path):
    config = tf.estimator.RunConfig(str(tmp_path), save_checkpoints_steps=1)
    eh.Estimator(programs.line_model, config=config).train(programs.line_input(2))
    assert len(list(tmp_path.glob("*.index"))) == 3


@pytest.mark.skipif("CURRENT_STACK_PYTHON" not in os.environ, reason="needs CURRENT_STACK_PYTHON")
@pytest.mark.parametrize("legacy_keras", ["0", "1"])
@pytest.mark.slow
def test_a_model_dir_of_2_15_resumes_on_the_current_stack(tmp_path, legacy_keras):
    from tests.legacy import old_program

    real = tf.estimator.Estimator(old_program.model_fn, str(tmp_path / "old"))
    halfway = real.train(old_program.input_fn, max_steps=5).evaluate(old_program.input_fn, 1)
    shutil.copytree(tmp_path / "old", tmp_path / "moved")
    expected = real.train(old_program.input_fn, max_steps=10).evaluate(old_program.input_fn, 1)
    python = os.environ["CURRENT_STACK_PYTHON"]
    output = subprocess.check_output(
        [python, "-m", "tests.legacy.old_program", tmp_path / "moved", "10"],
        env=child_environment(TF_USE_LEGACY_KERAS=legacy_keras),
    )
    assert json.loads(output) == pytest.approx(expected, rel=1e-4)
    assert expected["loss"] != pytest.approx(halfway["loss"], rel=1e-2)
