"""Small TPU programs, and what NumPy says that they do."""

import contextlib
import re

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from tests.graphs import cpus, v1

RATE = 0.1
_rng = np.random.default_rng(0)
X, Y = np.float32(_rng.normal(size=(48, 2))), np.float32(_rng.normal(size=(48, 1)))


def input_fn(params):
    rows = tf.data.Dataset.from_tensor_slices(({"x": X}, Y)).repeat()
    return rows.batch(params["batch_size"], drop_remainder=True)


def estimator(
    model_fn, directory, shards=2, iterations=3, size=8, tpu=None, config=None, engine=None, **more
):
    tpu_config = eh.tpu.TPUConfig(iterations, **tpu or {})
    sizes = {f"{name}_batch_size": size for name in ("train", "eval", "predict")}
    where = {"devices": cpus(shards), "engine": engine} if shards else {"use_tpu": False}
    run_config = eh.tpu.RunConfig(tpu_config, **config or {})
    return eh.TPUEstimator(model_fn, directory, run_config, **sizes, **where, **more)


def line(features):
    return features["x"] @ v1.get_variable("w", [2, 1], initializer=v1.ones_initializer)


class AssigningOptimizer(v1.train.Optimizer):
    """It makes its slot and assigns its variables itself, and leaves the step to the program."""

    def __init__(self):
        super().__init__(False, "Assigning")

    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        ((gradient, variable),) = grads_and_vars
        slot = v1.get_variable(
            "w/m", variable.shape, initializer=v1.zeros_initializer, trainable=False
        )
        momentum = 0.5 * slot + gradient
        return tf.group(variable.assign(variable - RATE * momentum), slot.assign(momentum))


def hand_written(clip=None, optimizer=lambda: v1.train.MomentumOptimizer(RATE, 0.5), **fields):
    """A line, trained with momentum. Each of `fields` is a function of the batch and the loss."""

    def model_fn(features, labels, mode, params):
        y = line(features)
        if mode == "infer":
            return eh.TPUEstimatorSpec(mode, {"y": y})
        loss, step = tf.reduce_mean((y - labels) ** 2), v1.train.get_global_step()
        inner = optimizer()
        synced = v1.tpu.CrossShardOptimizer(inner) if params["use_tpu"] else inner
        gradients, variables = zip(*synced.compute_gradients(loss), strict=True)
        gradients = tf.clip_by_global_norm(gradients, clip)[0] if clip else gradients
        pairs = list(zip(gradients, variables, strict=True))
        train_op = tf.group(synced.apply_gradients(pairs), step.assign(step + 1))
        more = {name: make(features["x"], loss) for name, make in fields.items()}
        return eh.TPUEstimatorSpec(mode, loss=loss, train_op=train_op, **more)

    return model_fn


def with_a_head(optimizer=lambda: tf.keras.optimizers.SGD(RATE, 0.5)):
    def model_fn(features, labels, mode, params):
        head = eh.RegressionHead()
        return head.create_tpu_estimator_spec(features, mode, line(features), labels, optimizer)

    return model_fn


def rows_in_turn(step, shards, size=8):
    return np.split(np.arange(step * size, (step + 1) * size) % len(X), shards)


def descend(steps, shards=2, clip=None, rows=rows_in_turn):
    """The line's weights, when each shard's share of the gradient is clipped before the sum."""
    w, momentum = np.ones((2, 1)), 0
    for step in steps:
        parts = [2 * X[i].T @ (X[i] @ w - Y[i]) / len(i) / shards for i in rows(step, shards)]
        parts = [part * min(1, (clip or np.inf) / np.linalg.norm(part)) for part in parts]
        momentum = 0.5 * momentum + sum(parts)
        w = w - RATE * momentum
    return w


@contextlib.contextmanager
def compiled_programs():
    """A list that gains each `Program` that the JAX engine compiles."""
    from estimator_heads.jax_runtime.program import Program

    programs, compile_it = [], Program.compile
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Program, "compile", lambda self: programs.append(self) or compile_it(self))
        yield programs


def assert_is_portable(program):
    """It exports for other devices, with only those custom calls that XLA expands for any."""
    exported = program.export(["tpu", "cuda"])
    calls = set(re.findall(r"custom_call @([\w.]+)", exported.mlir_module()))
    assert calls <= {"Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape", "Qr", "Eigh"}
    assert "stablehlo.rng " not in exported.mlir_module()
