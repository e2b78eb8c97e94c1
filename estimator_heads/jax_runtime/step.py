"""What passes between TensorFlow and JAX."""

import dataclasses
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[np.generic]


@dataclasses.dataclass(frozen=True)
class LoweredStep:
    """One shard's step, as a pure function. All its fields can be stored as JSON.

        main(shard_index, *batch, *fed, *state) -> (*sent, *state)

    Attributes:
        module: The function, as StableHLO text.
        batch_count: How many tensors a shard's batch has.
        fed_count: How many values hooks can feed. Every shard gets the same.
        state_count: How many variables there are. The first is the global step.
        sent_count: How many tensors are for the host.
        is_training: Whether it trains. The first tensor that it sends is then its loss.
        seed: Keys its random ops.
        same_noise_as: For the name of a random op, that of an earlier one with the same seed.
    """

    module: str
    batch_count: int
    fed_count: int
    state_count: int
    sent_count: int
    is_training: bool
    seed: int
    same_noise_as: Mapping[str, str]
