"""Refuses, when the package is imported, a TensorFlow or Keras on which it would fail later."""

import os
import re

import tensorflow as tf

OLDEST_TENSORFLOW = (2, 15)
OLDEST_KERAS_3 = (3, 6)


def release_of(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def check(tensorflow_version: str, keras_version: str | None, backend: str) -> None:
    """Raises an `ImportError` that says what to install or set.

    Args:
        keras_version: That of Keras 3, or `None` if `tf.keras` is Keras 2.
    """
    if release_of(tensorflow_version) < OLDEST_TENSORFLOW:
        oldest = "{}.{}".format(*OLDEST_TENSORFLOW)
        raise ImportError(
            f"estimator_heads needs TensorFlow {oldest} or later, got {tensorflow_version}. "
            f'Run pip install "tensorflow>={oldest}".'
        )
    if backend != "tensorflow":
        raise ImportError(
            f"estimator_heads needs Keras's tensorflow backend, got {backend!r}. Set "
            "KERAS_BACKEND=tensorflow before Keras or TensorFlow is imported."
        )
    if keras_version is not None and release_of(keras_version) < OLDEST_KERAS_3:
        oldest = "{}.{}".format(*OLDEST_KERAS_3)
        raise ImportError(
            f"estimator_heads needs Keras {oldest} or later, got {keras_version}. Run pip install "
            f'"keras>={oldest}", which works with TensorFlow 2.16 and later.'
        )


def check_installed() -> None:
    try:
        is_keras_3 = hasattr(tf.keras, "ops")
    except ImportError:  # Keras does not load if its backend is not installed.
        check(tf.__version__, None, os.environ.get("KERAS_BACKEND") or "tensorflow")
        raise
    version, backend = tf.keras.__version__ if is_keras_3 else None, tf.keras.backend.backend()
    check(tf.__version__, version, backend)
