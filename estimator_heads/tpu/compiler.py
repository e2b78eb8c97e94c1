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

from estimator_heads.tpu.lowering import compiler_ir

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
    return compiler_ir(function, arguments, "hlo_serialized")
