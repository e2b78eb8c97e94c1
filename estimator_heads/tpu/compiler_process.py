"""The process that runs the TPU compiler: `python compiler_process.py <chip> <file of HLO>...`.

It needs JAX and nothing of this package, since TensorFlow would load `libtpu` if the two shared an
environment. For each file it writes the outcome, as JSON, to `<file>.json`.
"""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

# By the chip's name: the smallest slice of it, as JAX and as `libtpu` call that.
_SLICES = {"v5e": ("v5e:2x2", "v5litepod-4"), "v6e": ("v6e:2x2", "v6e-4")}
_ONE_GROUP = "replica_groups = dense<0> : tensor<1x1xi64>"


def compile_hlo(hlo: bytes, device: Any, *, to_run: bool) -> tuple[Any, str]:
    """Compiles TensorFlow's serialized HLO for a JAX device. Also returns it as StableHLO."""
    import numpy as np
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import _jax, xla_client
    from jax._src.lib.mlir import ir

    text = _jax.mlir.xla_computation_to_mlir_module(xla_client.XlaComputation(hlo))
    # Variables get one op of an older dialect. A conversion to the same type does nothing either.
    text = text.replace("mhlo.copy", "stablehlo.convert")
    # One core is compiled alone, so each sum across shards is over itself.
    text = re.sub(r"replica_groups = [^:]*: tensor<\w+>", _ONE_GROUP, text)
    options = compiler.get_compile_options(1, 1, device_assignment=np.array([[device.id]]))
    build = device.client.compile_and_load if to_run else device.client.compile
    with mlir.make_ir_context():
        return build(ir.Module.parse(text), xla_client.DeviceList((device,)), options), text


def _device(chip: str, log_dir: Path) -> Any:
    # Without the first switch, `libtpu` would ask a cloud metadata server about this machine.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", JAX_PLATFORMS="cpu", TPU_LOG_DIR=str(log_dir))
    if chip != "cpu":
        os.environ.update(
            TPU_ACCELERATOR_TYPE=_SLICES[chip][1],
            TPU_WORKER_HOSTNAMES="localhost",
            TPU_WORKER_ID="0",
        )
    import jax
    from jax.experimental import topologies

    if chip == "cpu":
        return jax.devices()[0]
    return topologies.get_topology_desc(_SLICES[chip][0], "tpu").devices[0]


def _outcome(hlo: bytes, device: Any) -> dict[str, object]:
    try:
        program, text = compile_hlo(hlo, device, to_run=device.platform == "cpu")
    except RuntimeError as error:
        return {"error": str(error)}
    memory = program.get_compiled_memory_stats()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "moved": int(program.cost_analysis().get("bytes accessed", 0)),
        "scratch": memory.temp_size_in_bytes,
        "peak": held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes,
        "scatters": text.count('"stablehlo.scatter"'),
    }


def main(chip: str, paths: list[Path]) -> None:
    device = _device(chip, paths[0].parent)
    for path in paths:
        Path(f"{path}.json").write_text(json.dumps(_outcome(path.read_bytes(), device)))


if __name__ == "__main__":
    main(sys.argv[1], list(map(Path, sys.argv[2:])))
