"""Builds the graphs that `TPUEstimator(use_tpu=True)` would run, and stops before running them."""

import contextlib
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import tensorflow as tf

from estimator_heads import compat
from estimator_heads.model_fn import ModelFn
from estimator_heads.runner.inputs import InputFn
from estimator_heads.specs.modes import ModeKeys
from estimator_heads.tpu.estimator import TPUEstimator
from estimator_heads.tpu.hardware import Tpu
from estimator_heads.tpu.shard import Shard
from estimator_heads.type_aliases import Hook

v1 = tf.compat.v1


class _Built(BaseException):
    """Carries the result out. It is not an `Exception`, which TPUEstimator would catch and log."""


class _StopBeforeSession(Hook):  # type: ignore[misc]
    """Interrupts the Estimator when its graph is complete and no session is open yet."""

    def begin(self) -> None:
        raise _Built(v1.get_default_graph())


class _StopAtTheShard(Tpu):
    """Interrupts our Estimator when it has recorded a shard."""

    def run(self, shard: Shard, batches: Sequence[Sequence[tf.Tensor]]) -> NoReturn:
        raise _Built(shard)


def build_tpu_graph(
    model_fn: ModelFn,
    input_fn: InputFn,
    mode: str,
    *,
    params: Mapping[str, Any] | None = None,
    cores: int = 2,
    batch_size: int = 8,
    control_flow_v2: bool = True,
    ours: bool = not compat.HAS_ESTIMATOR,
) -> tf.Graph:
    """The graph of one mode, for a made-up TPU with `cores` cores. See `check_tpu`.

    Args:
        ours: Whether this library's `TPUEstimator` builds it, and not TensorFlow 2.15's.
    """
    with _control_flow_version(control_flow_v2), compat.imaginary_tpu(cores):
        return _build(model_fn, input_fn, mode, params, batch_size, Tpu(cores) if ours else None)


def build_a_shard(
    model_fn: ModelFn,
    input_fn: InputFn,
    mode: str,
    *,
    params: Mapping[str, Any] | None,
    cores: int,
    batch_size: int,
    control_flow_v2: bool,
) -> Shard:
    """What one core of that TPU would compute in a step."""
    with _control_flow_version(control_flow_v2), compat.imaginary_tpu(cores):
        shard: Shard = _build(model_fn, input_fn, mode, params, batch_size, _StopAtTheShard(cores))
    return shard


def _build(
    model_fn: ModelFn,
    input_fn: InputFn,
    mode: str,
    params: Mapping[str, Any] | None,
    batch_size: int,
    tpu: Tpu | None,
) -> Any:
    sizes: dict[str, Any] = {
        f"{name}_batch_size": batch_size for name in ("train", "eval", "predict")
    }
    hooks = [_StopBeforeSession()]
    with tempfile.TemporaryDirectory() as model_dir, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is no checkpoint")
        if tpu is None:
            real = v1.estimator.tpu
            estimator = real.TPUEstimator(model_fn, model_dir, real.RunConfig(), params, **sizes)
        else:
            estimator = TPUEstimator(model_fn, model_dir, params=params, **sizes)
            estimator._cores = tpu
        try:
            if mode == ModeKeys.PREDICT:
                next(estimator.predict(input_fn, hooks=hooks))
            else:
                run = estimator.train if mode == ModeKeys.TRAIN else estimator.evaluate
                run(input_fn, hooks=hooks, steps=1)
        except _Built as built:
            return built.args[0]
    raise RuntimeError("TPUEstimator returned without building a graph.")


@contextlib.contextmanager
def _control_flow_version(v2: bool) -> Iterator[None]:
    """Sets the process's version of control flow for the length of a block."""
    switch = {True: v1.enable_control_flow_v2, False: v1.disable_control_flow_v2}
    before = v1.control_flow_v2_enabled()
    switch[v2]()
    try:
        yield
    finally:
        switch[before]()
