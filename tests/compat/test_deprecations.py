"""A whole job gets no deprecation notice but for its own calls."""

import subprocess
import sys

import pytest

from tests.stacks import child_environment

PROGRAM = """
import tensorflow as tf
import estimator_heads as eh

def model_fn(features, labels, mode):
    logits, optimizer = tf.keras.layers.Dense(1)(features["x"]), tf.keras.optimizers.Adam()
    return eh.BinaryClassHead().create_estimator_spec(features, mode, logits, labels, optimizer)

input_fn = lambda: tf.data.Dataset.from_tensors(({"x": [[1.0], [2.0]]}, [0, 1])).repeat(3)
receiver_fn = eh.export.build_parsing_serving_input_receiver_fn(
    {"x": tf.io.FixedLenFeature([1], tf.float32)}
)
config = eh.RunConfig(save_checkpoints_steps=1, keep_checkpoint_max=1)
estimator = eh.Estimator(eh.replicate_model_fn(model_fn), "model", config)
exporter = eh.FinalExporter("final", receiver_fn)
eh.train_and_evaluate(estimator, eh.TrainSpec(input_fn), eh.EvalSpec(input_fn, exporters=exporter))
list(estimator.predict(input_fn))
tf.compat.v1.to_float(1)
"""


@pytest.mark.slow
def test_only_the_programs_own_call_is_reported(tmp_path):
    command = [sys.executable, "-W", "error::DeprecationWarning:estimator_heads", "-c", PROGRAM]
    done = subprocess.run(
        command, cwd=tmp_path, env=child_environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    (notice,) = [line for line in done.stderr.splitlines() if "deprecated" in line]
    assert "to_float" in notice
