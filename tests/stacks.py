"""Which TensorFlow and Keras the tests are running on."""

import importlib.util
import os
from pathlib import Path

import tensorflow as tf

HAS_ESTIMATOR = tf.__version__.startswith("2.15.")
HAS_JAX = importlib.util.find_spec("jax") is not None
KERAS_3 = hasattr(tf.keras, "ops")
# Towers refuse Keras's metrics on these, as docs/migration.md says.
KERAS_3_6_OR_7 = KERAS_3 and tf.keras.version().startswith(("3.6.", "3.7."))
LOGICAL_CPUS = 4
ROOT = Path(__file__).absolute().parents[1]


def child_environment(**variables):
    """The environment for a subprocess that imports this checkout."""
    return {**os.environ, "PYTHONPATH": str(ROOT), **variables}
