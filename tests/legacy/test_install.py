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

from tensorflow.python.estimator.canned import head, optimizers
from tensorflow_estimator.python.estimator.canned.head import _Head
import tensorflow_estimator.python.estimator.run_config as run_config

assert estimator is tf.estimator and v1.estimator is tf.compat.v1.estimator
assert estimator.DNNClassifier is eh.DNNClassifier is not v1.estimator.DNNClassifier
assert (head._Head, run_config.RunConfig) == (_Head, eh.RunConfig)
assert tf.keras.estimator.model_to_estimator is eh.model_to_estimator
assert tf.data.experimental.CheckpointInputPipelineHook is eh.CheckpointInputPipelineHook
assert tf.keras.layers.DenseFeatures is v1.keras.layers.DenseFeatures is eh.DenseFeatures
assert (Estimator, ModeKeys, TPUEstimator) == (eh.Estimator, eh.ModeKeys, eh.TPUEstimator)
assert estimator.export.PredictOutput is eh.export.PredictOutput
assert estimator.MultiHead is eh.MultiHead
assert estimator.LoggingTensorHook is v1.train.LoggingTensorHook
assert estimator.experimental.stop_if_lower_hook is eh.early_stopping.stop_if_lower_hook
with pytest.raises(AttributeError, match="no BoostedTreesClassifier.*Decision Forests"):
    tf.estimator.BoostedTreesClassifier
with pytest.raises(ImportError, match="no LinearSDCA.*Ftrl"):
    from tensorflow.estimator.experimental import LinearSDCA
with pytest.raises(AttributeError, match="needs Keras 2: install tf-keras"):
    v1.layers.dense
assert v1.compat.v1.estimator is v1.estimator and v1.compat.v2.estimator is tf.estimator
with pytest.raises(AttributeError, match="no SequenceFeatures. It needs Keras 2"):
    tf.keras.experimental.SequenceFeatures
with pytest.raises(AttributeError, match="no _check_dense_labels.*run --original"):
    head._check_dense_labels_match_logits_and_reshape

from tensorflow.python.ops import array_ops, control_flow_ops
from tensorflow.python.training.tracking import base, tracking
from tensorflow.python.training.tracking.util import Checkpoint
from tensorflow.python.distribute import distribution_strategy_context as context

assert array_ops.stack is tf.stack and control_flow_ops.cond is v1.cond
assert Checkpoint is tf.train.Checkpoint and context.get_strategy is tf.distribute.get_strategy
assert issubclass(tf.Module, tracking.AutoTrackable) and issubclass(tf.Module, base.Trackable)
for name in ("contrib", "layers"):
    with pytest.raises(AttributeError, match="run --tf1"):
        getattr(tf, name)
"""


@pytest.mark.no_estimator
def test_the_old_names_work_as_attributes_and_imports():
    subprocess.run([sys.executable, "-c", PROGRAM], env=child_environment(), check=True)


@pytest.mark.estimator
def test_the_real_estimator_is_left_alone():
    real = tf.estimator.Estimator
    eh.install()
    assert tf.estimator.Estimator is real is not eh.Estimator
