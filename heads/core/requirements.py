"""Fails a batch whose values are wrong. For a valid batch, only one scalar reaches the host.

Finding the values at fault makes a GPU wait for the host, so that is left to a branch that runs
only after a failure. The branch is a raw `If`: `tf.cond` would be traced anew for each head, and
would put the whole graph on TensorFlow's slower executor.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from estimator_heads import placement

_Function: TypeAlias = tf.types.experimental.ConcreteFunction


class Requirement(NamedTuple):
    """Each of `values` must be `valid`. The `message` is followed by those that are not."""

    message: str
    valid: tf.Tensor
    values: tf.Tensor


def assertion(passed: tf.Tensor, message: str, *details: tf.Tensor | str) -> tf.Operation | None:
    """The raw op is one node, where `tf.debugging` would build dozens."""
    return tf.raw_ops.Assert(condition=passed, data=[message, *details], summarize=8)


def assert_all(passed: tf.Tensor, requirements: Sequence[Requirement]) -> list[tf.Operation]:
    """Ops that raise the first broken requirement's error, unless the scalar `passed` is true."""
    if tf.executing_eagerly():
        if not passed:
            for each in requirements:
                _assert_no_faults(each.message, each.values, _faults(each.valid))
        return []
    # A GPU's branch can hold no strings, so it only says where the wrong words are.
    words = [each for each in requirements if each.values.dtype == tf.string]
    numbers = [each for each in requirements if each.values.dtype != tf.string]
    if_passed, if_failed = _branches(
        tuple((each.message, each.values.dtype) for each in numbers), len(words)
    )
    inputs = [tensor for each in numbers for tensor in (each.valid, each.values)]
    result = tf.raw_ops.If(
        cond=passed,
        input=inputs + [each.valid for each in words],
        Tout=[tf.int64] * len(words),
        then_branch=if_passed,
        else_branch=if_failed,
    )
    if not words:
        return [result]
    with placement.on_the_host():
        return [
            _assert_no_faults(w.message, w.values, faults)
            for w, faults in zip(words, result, strict=True)
        ]


def _faults(valid: tf.Tensor) -> tf.Tensor:
    return tf.where(~tf.reshape(valid, [-1]))


def _assert_no_faults(message: str, values: tf.Tensor, faults: tf.Tensor) -> tf.Operation | None:
    wrong = tf.gather_nd(tf.reshape(values, [-1]), faults)
    return assertion(tf.equal(tf.size(faults), 0), message, wrong)


@functools.lru_cache(maxsize=256)
def _branches(
    numbers: tuple[tuple[str, tf.DType], ...], word_checks: int
) -> tuple[_Function, _Function]:
    """Both take `valid` and `values` for each of the `numbers`, then `valid` for the words."""
    dtypes = [each for _, dtype in numbers for each in (tf.bool, dtype)] + [tf.bool] * word_checks

    def report_faults(*inputs: tf.Tensor) -> list[tf.Tensor]:
        remaining = iter(inputs)
        for message, _ in numbers:
            valid, values = next(remaining), next(remaining)
            _assert_no_faults(message, values, _faults(valid))
        return [_faults(valid) for valid in remaining]

    return _doing_nothing(tuple(dtypes), word_checks), _traced(report_faults, dtypes)


@functools.cache
def _doing_nothing(dtypes: tuple[tf.DType, ...], word_checks: int) -> _Function:
    return _traced(lambda *_: [tf.zeros([0, 1], tf.int64) for _ in range(word_checks)], dtypes)


def _traced(function: Callable[..., list[tf.Tensor]], dtypes: Sequence[tf.DType]) -> _Function:
    with tf.Graph().as_default():  # It serves many graphs, so it must take on no scope of this one.
        specs = [tf.TensorSpec(None, dtype) for dtype in dtypes]
        return tf.function(function, autograph=False).get_concrete_function(*specs)
