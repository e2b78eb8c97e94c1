"""Keeps TensorFlow's deprecation notices about this library's own calls out of the user's log.

The hooks, savers and signatures of `tf.compat.v1` are all that an Estimator can be made of, and a
user can do nothing about our use of them. Notices about the user's own calls still appear, unless
we called that function first: TensorFlow gives each notice once.
"""

import inspect
import logging
import traceback

import tensorflow as tf

_PASSED_THROUGH = ("tensorflow", "tensorflow_estimator", "logging", "contextlib")


def hide_our_own() -> None:
    tf.get_logger().addFilter(_is_for_the_user)


def _is_for_the_user(record: logging.LogRecord) -> bool:
    if not str(record.msg).startswith("From %s") or "deprecated" not in str(record.msg):
        return True
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    callers = (module.partition(".")[0] for module in modules if module != __name__)
    return next((each for each in callers if each not in _PASSED_THROUGH), "") != "estimator_heads"
