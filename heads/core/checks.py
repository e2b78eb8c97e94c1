"""Checks of tensors, with errors that name the head."""

import contextlib
import math
import re
from collections.abc import Iterator

import tensorflow as tf

from estimator_heads import compat


def owner(head_type: type, name: object) -> str:
    return head_type.__name__ if name is None else f"{head_type.__name__} {name!r}"


class Checks:
    """Collects the checks of one batch that can only be made when it runs."""

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self._passed: list[tf.Tensor] = []
        self._assertions: list[tf.Operation] = []

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.owner}: {message}.")

    def require(
        self, valid: tf.Tensor, values: tf.Tensor, expectation: str, masked: tf.Tensor | None = None
    ) -> None:
        """Fails the batch, quoting the `values` at fault, unless each is `valid` or `masked`."""
        if masked is not None:
            valid |= masked
        passed = tf.reduce_all(valid)
        if compat.in_xla():
            self._passed.append(passed)
            return
        if valid.shape.rank != 2:
            valid, values = tf.reshape(valid, [-1]), tf.reshape(values, [-1])
        self.confirm(passed, f"{expectation}, got", tf.gather_nd(values, tf.where(~valid)))

    def confirm(self, passed: tf.Tensor, message: str, *details: tf.Tensor | str) -> None:
        """Fails the batch unless the scalar `passed` is true."""
        self._passed.append(passed)
        if not compat.in_xla():
            # One node, where `tf.debugging` builds dozens.
            data = [f"{self.owner}: {message}", *details]
            self._assertions.append(tf.raw_ops.Assert(condition=passed, data=data, summarize=8))

    def first(self) -> contextlib.AbstractContextManager[None]:
        """Ops built in this context wait for the checks, whose errors are the clearer ones."""
        waited_for = [op for op in self._assertions if op is not None]
        return tf.control_dependencies(waited_for)  # type: ignore[no-any-return]

    def spoil(self, values: tf.Tensor) -> tf.Tensor:
        """`values`, or NaN if a check failed. XLA drops assertions, even from a finished graph."""
        if not self._passed:
            return values
        with self.first():
            return values * tf.where(tf.reduce_all(self._passed), 1.0, math.nan)


@contextlib.contextmanager
def as_value_errors(owner: str) -> Iterator[None]:
    """When eager, a failed check is a `ValueError`, as it is in `tf.estimator`."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        failure = re.search(r"assertion failed: \[(.*?)\] (.*)", error.message)
        if failure is None or not failure[1].startswith(owner.split()[0]):
            raise
        details = re.sub(r"\s*\[Op:.*", "", failure[2])
        raise ValueError(_unescaped(f"{failure[1]} {details}.")) from None


def _unescaped(text: str) -> str:
    """TensorFlow prints strings with C escapes, and so non-ASCII labels in octal."""
    return text.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")
