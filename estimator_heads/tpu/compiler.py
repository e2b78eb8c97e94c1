"""Compiles TensorFlow functions for a TPU, on a machine that has none.

hlo = lowered(lambda x: x @ x, tf.TensorSpec([1024, 1024]))
compile_for("v5e", {"square": hlo})["square"].peak
"""

import dataclasses
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import tensorflow as tf

from estimator_heads import compat, graphs
from estimator_heads.tpu.shard import Shard

PYTHON_VARIABLE = "ESTIMATOR_HEADS_TPU_PYTHON"
"""The environment variable that names the Python which has the compiler."""

MEMORY = {"v5e": 16 << 30, "v6e": 32 << 30}
"""Each chip's memory in bytes."""

_HOW_TO_GET_IT = f"""The TPU compiler needs an environment of its own, with no TensorFlow in it:
    python3 -m venv ~/tpu-compiler && ~/tpu-compiler/bin/pip install "jax[tpu]==0.10.2"
    export {PYTHON_VARIABLE}=~/tpu-compiler/bin/python
That needs Linux on x86-64, and Python 3.11 or later."""


@dataclasses.dataclass(frozen=True)
class Compiled:
    """What the compiler says of a program. Sizes are in bytes.

    Attributes:
        error: Why it does not compile, in which case the figures are 0.
        moved: What one run reads and writes.
        scratch: The memory that it needs beside its inputs and outputs.
        peak: All the memory that it needs.
        scatters: How many it has. They are slow, and the compiler's estimates leave them out.
    """

    error: str | None = None
    moved: int = 0
    scratch: int = 0
    peak: int = 0
    scatters: int = 0


def compiler_python() -> str:
    """The Python that has the compiler. Without one, the error says how to get it."""
    if not os.path.isfile(python := os.environ.get(PYTHON_VARIABLE, "")):
        raise RuntimeError(
            f"{PYTHON_VARIABLE} must name a Python, got {python!r}. {_HOW_TO_GET_IT}"
        )
    return python


def compile_for(chip: str, programs: Mapping[str, bytes]) -> dict[str, Compiled]:
    """Compiles results of `lowered` for one of `MEMORY`'s chips, or with JAX for the `"cpu"`."""
    script = Path(__file__).with_name("compiler_process.py")
    with tempfile.TemporaryDirectory() as directory:
        paths = {name: Path(directory, str(index)) for index, name in enumerate(programs)}
        for name, path in paths.items():
            path.write_bytes(programs[name])
        command = [compiler_python(), "-I", str(script), chip, *map(str, paths.values())]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(
                f"The TPU compiler failed:\n{result.stderr[-2000:]}\n{_HOW_TO_GET_IT}"
            )
        return {
            name: Compiled(**json.loads(Path(f"{path}.json").read_text()))
            for name, path in paths.items()
        }


def lowered(function: Callable[..., object], *arguments: object) -> bytes:
    """A function of tensors, or of their specs, as serialized HLO."""
    compiled = tf.function(function, jit_compile=True, autograph=False)
    return bytes(compiled.experimental_get_compiler_ir(*arguments)(stage="hlo_serialized"))


def variable_bytes(shard: Shard) -> int:
    """The size of the variables that a shard's step uses."""
    variables = [op for op in graphs.ops_of(shard.recording.shared) if op.type == "VarHandleOp"]
    return sum(
        tf.TensorShape(op.get_attr("shape")).num_elements() * op.get_attr("dtype").size
        for op in variables
    )


def lowered_shard(shard: Shard) -> bytes:
    """One shard's step, without its sums across shards."""
    with compat.eager_mode():
        # The list keeps the variables alive for as long as their handles are used.
        outside = [_eager_stand_in(tensor.op) for tensor in shard.recording.shared]
        shared = [getattr(each, "handle", each) for each in outside]

        def step(*inputs: tf.Tensor) -> list[tf.Tensor]:
            copy = shard.recording.replay(inputs, shared=shared)
            with tf.control_dependencies([copy[op] for op in shard.effects]):
                return [tf.identity(copy[tensor]) for tensor in shard.sent]

        return lowered(step, *(tf.TensorSpec(x.shape, x.dtype) for x in shard.recording.inputs))


def _eager_stand_in(op: tf.Operation) -> tf.Variable | tf.Tensor:
    if op.type == "VarHandleOp":  # Memory that is never written to costs nothing.
        shape = tf.TensorShape(op.get_attr("shape"))
        return tf.Variable(tf.raw_ops.Empty(shape=shape, dtype=op.get_attr("dtype")))
    if op.type == "PlaceholderWithDefault":
        return tf.constant(tf.get_static_value(op.inputs[0]))
    if op.type == "Placeholder":
        return tf.zeros(op.outputs[0].shape, op.outputs[0].dtype)
    raise ValueError(f"A TPU cannot use {op.name!r} ({op.type}).")
