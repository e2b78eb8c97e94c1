"""Builds the graphs that `TPUEstimator(use_tpu=True)` would run, and stops before running them."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from estimator_heads import compat
from estimator_heads.model_fn import ModelFn
from estimator_heads.runner.inputs import InputFn
from estimator_heads.specs.modes import ModeKeys
from estimator_heads.type_aliases import Hook

v1 = tf.compat.v1


class _GraphBuilt(BaseException):
    """Carries the graph out. It is not an `Exception`, which TPUEstimator would catch and log."""


class _StopBeforeSession(Hook):  # type: ignore[misc]
    """Interrupts the Estimator when its graph is complete and no session is open yet."""

    def begin(self) -> None:
        raise _GraphBuilt(v1.get_default_graph())


def build_tpu_graph(
    model_fn: ModelFn,
    input_fn: InputFn,
    mode: str,
    *,
    params: Mapping[str, Any] | None = None,
    cores: int = 2,
    batch_size: int = 8,
    control_flow_v2: bool = True,
) -> tf.Graph:
    """The graph of one mode, for a made-up TPU with `cores` cores. See `check_tpu`."""
    tpu, hooks = v1.estimator.tpu, [_StopBeforeSession()]
    with (
        tempfile.TemporaryDirectory() as model_dir,
        _control_flow_version(control_flow_v2),
        compat.imaginary_tpu(cores),
    ):
        sizes = {f"{name}_batch_size": batch_size for name in ("train", "eval", "predict")}
        estimator = tpu.TPUEstimator(model_fn, model_dir, tpu.RunConfig(), params, **sizes)
        try:
            if mode == ModeKeys.PREDICT:
                next(estimator.predict(input_fn, hooks=hooks))
            else:
                run = estimator.train if mode == ModeKeys.TRAIN else estimator.evaluate
                run(input_fn, hooks=hooks, steps=1)
        except _GraphBuilt as built:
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
