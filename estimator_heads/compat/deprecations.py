"""Keeps TensorFlow's deprecation notices about this library's own calls out of the user's log.

The hooks, savers and signatures of `tf.compat.v1` are all that an Estimator can be made of, and a
user can do nothing about our use of them. Notices about the user's own calls still appear, unless
we called that function first: TensorFlow gives each notice once.
"""

import inspect
import itertools
import logging
import os
import traceback
import warnings

import tensorflow as tf

_PASSED_THROUGH = ("tensorflow", "tensorflow_estimator", "logging", "contextlib")
_KEPT_PACKAGES = ("keras", "tensorflow_estimator")
_KEPT_ALIVE = (
    "feature_column",
    "Estimator",
    "estimator",
    "python.compat",
    "python.saved_model",
    "python.training",
    "resource_variables",
)


def hide_our_own() -> None:
    tf.get_logger().addFilter(_is_for_the_user)


def show_one_notice_of_what_is_kept(all_of_tf1: bool) -> None:
    """For the launcher, whose user knows that the program is old."""
    shown = itertools.count()

    def is_new(record: logging.LogRecord) -> bool:
        if not _is_a_notice(record):
            return True
        caller, _, subject = record.getMessage().partition("\n")[0].partition(": ")
        is_kept = all_of_tf1 or any(f"{name}{os.sep}" in caller for name in _KEPT_PACKAGES)
        is_kept |= any(words in subject for words in _KEPT_ALIVE)
        return not is_kept or next(shown) == 0

    tf.get_logger().addFilter(is_new)
    warnings.filterwarnings("ignore", r"`(tf\.layers|tf\.nn\.rnn_cell|layer)\.\w+` is deprecated")


def _is_a_notice(record: logging.LogRecord) -> bool:
    return str(record.msg).startswith("From %s") and "deprecated" in str(record.msg)


def _is_for_the_user(record: logging.LogRecord) -> bool:
    if not _is_a_notice(record):
        return True
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    callers = (module.partition(".")[0] for module in modules if module != __name__)
    return next((each for each in callers if each not in _PASSED_THROUGH), "") != "estimator_heads"
