"""`install()`, in a process of its own where it would change `tf`."""

import subprocess
import sys

import pytest
import tensorflow as tf

import estimator_heads as eh
from tests.stacks import child_environment

PROGRAM = """
import pytest, tensorflow as tf, estimator_heads as eh
assert not hasattr(tf, "estimator")
eh.install()
eh.install()

import tensorflow.compat.v1 as v1
import tensorflow.estimator.export
from tensorflow import estimator
from tensorflow.compat.v1.estimator.tpu import TPUEstimator
from tensorflow.estimator import Estimator, ModeKeys

assert estimator is tf.estimator is v1.estimator is tf.compat.v1.estimator
assert (Estimator, ModeKeys, TPUEstimator) == (eh.Estimator, eh.ModeKeys, eh.TPUEstimator)
assert estimator.export.PredictOutput is eh.export.PredictOutput
assert estimator.MultiHead is eh.MultiHead
assert estimator.LoggingTensorHook is v1.train.LoggingTensorHook
assert estimator.experimental.stop_if_lower_hook is eh.early_stopping.stop_if_lower_hook
with pytest.raises(AttributeError, match="no DNNClassifier.*write a model_fn"):
    tf.estimator.DNNClassifier
with pytest.raises(ImportError, match="no LinearRegressor.*write a model_fn"):
    from tensorflow.estimator import LinearRegressor
with pytest.raises(AttributeError, match="Use numpy_input_fn"):
    v1.estimator.inputs.pandas_input_fn
"""


@pytest.mark.no_estimator
def test_the_old_names_work_as_attributes_and_imports():
    subprocess.run([sys.executable, "-c", PROGRAM], env=child_environment(), check=True)


@pytest.mark.estimator
def test_the_real_estimator_is_left_alone():
    real = tf.estimator.Estimator
    eh.install()
    assert tf.estimator.Estimator is real is not eh.Estimator
