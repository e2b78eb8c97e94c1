"""The bytes that a step of the JAX engine moves, read from its compiled module."""

import math
import re

import numpy as np

_COLLECTIVE = re.compile(r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute)[-\w]*\(")
_ARRAY = re.compile(r"[a-z]+(\d*)\[([\d,]*)\]")


def bytes_between_devices(program):
    """What each shard adds to the sums of one step. Those that run once a chunk are left out."""
    outside_the_loop = program.compiled.as_text().rpartition("\nENTRY ")[0]
    arrays = [
        each for kinds in _COLLECTIVE.findall(outside_the_loop) for each in _ARRAY.findall(kinds)
    ]
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", sizes)))
        for bits, sizes in arrays
    )


def bytes_with_the_host(program):
    """What all shards take from the host in one step, and what they give it.

    These are the compiled function's arguments and results, less the state, which it keeps.
    """
    (*_, batches, _), _ = program.compiled.args_info
    _, progress = program.compiled.out_info
    return [
        sum(math.prod(each.shape) * np.dtype(each.dtype).itemsize for each in arrays)
        // program.chunk_length
        for arrays in (batches, progress.sent)
    ]
