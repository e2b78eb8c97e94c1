"""Whole jobs as the JAX engine lowers them: what they move, and copies for `on_device.py`.

python -m benchmarks.lowered_jobs <directory> [<shards>]
"""

import dataclasses
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import shards, traffic


def jobs():
    yield "32-64-10 network", shards.dense_job(*shards.SMALL)
    yield "Transformer", shards.keras_job("transformer", 0)
    yield "Transformer with dropout", shards.keras_job("transformer", shards.DROPOUT)
    yield "Convolutional network", shards.keras_job("convolutional", 0)


@dataclasses.dataclass
class Loop:
    """One loop of a job: its `Program`, the names and first values of its state, its batches."""

    program: object
    names: list[str]
    start: list[np.ndarray]
    batches: list[np.ndarray]


def _trained(job, count, engine):
    devices = [f"/cpu:{index}" for index in range(count)]
    with tempfile.TemporaryDirectory() as directory:
        estimator = job.estimator(directory, devices=devices, engine=engine)
        estimator.train(lambda params: job.dataset_fn(), steps=job.loop)
        return {name: estimator.get_variable_value(name) for name in estimator.get_variable_names()}


def watched(job, count):
    """Runs a loop on the JAX engine. Returns it, and the variables after it by name."""
    from estimator_heads.jax_runtime.program import Program
    from estimator_heads.tpu.lowering import Lowering

    def spy(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    with (
        spy(Lowering, "step") as step,
        spy(Program, "write") as write,
        spy(Program, "send") as send,
    ):
        trained = _trained(job, count, "jax")
    (lowering,), (program, start) = step.call_args.args, write.call_args_list[0].args
    chunks = [zip(*call.args[1], strict=True) for call in send.call_args_list]
    batches = [np.concatenate(parts, axis=1) for parts in zip(*chunks, strict=True)]
    names = [handle.op.name for handle in lowering.variables]
    return Loop(program, names, list(start.values()), batches), trained


def report():
    """The lines of a table of what a step of each job moves, in two shards."""
    yield "| Bytes a step, on two devices | State | From the host | To the host | Summed |"
    yield "|---|---|---|---|---|"
    for name, job in jobs():
        loop, _ = watched(job, 2)
        state = sum(each.nbytes for each in loop.start)
        moved = (
            *traffic.bytes_with_the_host(loop.program),
            traffic.bytes_between_devices(loop.program),
        )
        yield f"| {name} | {' | '.join(f'{size:,}' for size in (state, *moved))} |"


def store(directory, count):
    """Writes each job's step, start and batches, and the variables that it must end with.

    Those come from the session engine, unless they depend on the noise that JAX draws.
    """
    directory.mkdir(parents=True, exist_ok=True)
    index = []
    for number, (name, job) in enumerate(jobs()):
        loop, trained = watched(job, count)
        if "dropout" not in name:
            trained = _trained(job, count, "session")
        arrays = {"start": loop.start, "batch": loop.batches, "end": map(trained.get, loop.names)}
        named = {f"{kind}{i}": each for kind in arrays for i, each in enumerate(arrays[kind])}
        np.savez(directory / f"job{number}.npz", **named)
        index.append({"name": name, "step": dataclasses.asdict(loop.program.module.step)})
    (directory / "jobs.json").write_text(json.dumps(index))


if __name__ == "__main__":
    count = int(sys.argv[2]) if sys.argv[2:] else 1
    os.environ["JAX_PLATFORMS"] = "cpu"
    store(Path(sys.argv[1]), count)
