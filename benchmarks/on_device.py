"""Runs lowered steps and whole jobs on whatever devices JAX finds. It needs only JAX and NumPy.

python -m benchmarks.xla stored           # The heads' steps, with TensorFlow, on any machine.
python -m benchmarks.lowered_jobs stored  # Whole jobs, likewise.
python -m benchmarks.on_device stored     # Either or both, with JAX 0.10, beside the devices.
"""

import os

os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # Any libtpu would otherwise ask a cloud metadata server.

import json
import re
import statistics
import sys
import time
import types
from pathlib import Path

import jax
import numpy as np

from benchmarks import data

# The packages' own `__init__` would import TensorFlow, which the modules below do not need.
for _name in ("estimator_heads", "estimator_heads.tpu"):
    sys.modules[_name] = types.ModuleType(_name)
    sys.modules[_name].__path__ = [str(Path(__file__).parents[1].joinpath(*_name.split(".")))]

from estimator_heads.jax_runtime.module import Module  # noqa: E402
from estimator_heads.jax_runtime.program import Program  # noqa: E402
from estimator_heads.jax_runtime.step import LoweredStep  # noqa: E402
from estimator_heads.tpu.compiler_process import compile_hlo  # noqa: E402

# GPUs and TPUs multiply with fewer bits than a CPU.
_MOST_ERROR = 0.02
_DTYPES = {"f32": np.float32, "f64": np.float64, "i64": np.int64}


class Step:
    """A program whose arguments are a batch, then any totals, which start at 0 and are returned."""

    def __init__(self, path, batch):
        self._program, text = compile_hlo(path.read_bytes(), jax.devices()[0], to_run=True)
        signature = next(line for line in text.splitlines() if "@main(" in line).split("->")[0]
        kinds = [each.split("x") for each in re.findall(r"tensor<(\w+)>", signature)[len(batch) :]]
        zeros = [np.zeros([int(size) for size in shape], _DTYPES[dtype]) for *shape, dtype in kinds]
        self._batch, self._totals = jax.device_put(batch), jax.device_put(zeros)

    def __call__(self):
        results = jax.block_until_ready(self._program.execute([*self._batch, *self._totals]))
        self._totals = results[len(results) - len(self._totals) :]
        return results

    def milliseconds(self):
        began, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < 0.2:
            self()
            calls += 1
        return 1e3 * elapsed / calls


def run_jobs(directory):
    """Trains each job for a loop, and compares its variables with the stored ones."""
    print(
        f"| On the {jax.devices()[0].device_kind} | Shards | Error | ms a step |\n|---|---|---|---|"
    )
    for number, job in enumerate(json.loads((directory / "jobs.json").read_text())):
        step, stored = LoweredStep(**job["step"]), np.load(directory / f"job{number}.npz")
        start, end = (
            [stored[f"{kind}{i}"] for i in range(step.state_count)] for kind in ("start", "end")
        )
        batches = [stored[f"batch{i}"] for i in range(step.batch_count)]
        shards, steps = batches[0].shape[:2]
        program = Program(Module(step), jax.devices()[:shards], steps).compile()
        program.write(dict(enumerate(start)))
        _run_a_loop(program, batches)
        error = _error(start, program.read(range(len(start))), end)
        assert error < _MOST_ERROR, f"{job['name']}: the variables are off by {error:.1%}"
        seconds = statistics.median(_run_a_loop(program, batches) for _ in range(7))
        print(f"| {job['name']} | {shards} | {error:.1e} | {1e3 * seconds / steps:.3g} |")


def _run_a_loop(program, batches):
    """Returns its seconds, with the copying of the batches, which are `[shards, steps, ...]`."""
    began, length = time.perf_counter(), program.chunk_length
    for first in range(0, batches[0].shape[1], length):
        chunk = list(zip(*(each[:, first : first + length] for each in batches), strict=True))
        program.finish(program.start(program.send(chunk, len(chunk[0][0]))))
    return time.perf_counter() - began


def _error(start, found, wanted):
    """How far the floats are from those wanted, as a share of how far training moves them."""
    np.testing.assert_equal(found[0], wanted[0], "the global step")
    floats = [i for i, each in enumerate(start) if each.dtype.kind == "f"]
    start, found, wanted = (
        np.concatenate([np.ravel(arrays[i]) for i in floats]) for arrays in (start, found, wanted)
    )
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted - start)


def run_steps(directory):
    print(f"| On the {jax.devices()[0].device_kind}, ms | Ours | Floor |\n|---|---|---|")
    for number, work in enumerate(json.loads((directory / "index.json").read_text())):
        source, sizes = work["data"]
        batch = list(getattr(data, source)(*sizes))
        steps = [Step(directory / f"{number}-{who}.hlo", batch) for who in ("ours", "floor")]
        for result, (stride, answer) in zip(steps[0](), work["answers"], strict=False):
            found = np.ravel(result)[::stride]
            np.testing.assert_allclose(found, answer, 1e-4, 1e-7, err_msg=work["name"])
        rounds = [[step.milliseconds() for step in steps] for _ in range(7)]
        medians = [f"{statistics.median(times):.3g}" for times in zip(*rounds, strict=True)]
        print(f"| {work['name']} | {' | '.join(medians)} |")


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    if not any(directory.glob("*.json")):
        sys.exit(f"{directory} has no stored steps or jobs.\n{__doc__}")
    if (directory / "jobs.json").exists():
        run_jobs(directory)
    if (directory / "index.json").exists():
        with jax.enable_x64():
            run_steps(directory)
