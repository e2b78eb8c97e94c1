"""Runs the heads' lowered steps on whatever device JAX finds. It needs only JAX and NumPy.

python -m benchmarks.xla steps         # With TensorFlow, on any machine.
python -m benchmarks.on_device steps   # With JAX 0.10, beside the device.
"""

import os

os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # Any libtpu would otherwise ask a cloud metadata server.

import json
import re
import runpy
import statistics
import sys
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks import data

# Importing it by name would import the package, and so TensorFlow.
_COMPILING = Path(__file__).parents[1] / "estimator_heads/tpu/compiler_process.py"
compile_hlo = runpy.run_path(str(_COMPILING))["compile_hlo"]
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


def main(directory):
    jax.config.update("jax_enable_x64", True)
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
    main(Path(sys.argv[1]))
