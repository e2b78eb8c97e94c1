"""The processes of `jax.distributed` that train one model together, as a TPU pod's hosts do."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import numpy.typing as npt

_Array = TypeVar("_Array", bound=npt.NDArray[np.generic])


@dataclasses.dataclass(frozen=True)
class Processes:
    """This process's place among them. The default is a process that works alone.

    Each method waits for the others, so all must call it at the same point.
    """

    index: int = 0
    count: int = 1

    @classmethod
    def of_jax(cls) -> "Processes":
        """Those that this process has joined, if it has joined any."""
        jax = sys.modules.get("jax")
        has_joined = jax is not None and jax.distributed.is_initialized()
        return cls(jax.process_index(), jax.process_count()) if jax and has_joined else cls()

    @property
    def is_first(self) -> bool:
        """Whether this is the one that writes files."""
        return self.index == 0

    def any(self, yes: bool) -> bool:
        """Whether any of them says yes."""
        if self.count == 1:
            return yes
        from jax.experimental import multihost_utils

        return bool(multihost_utils.process_allgather(np.array(yes)).any())

    def wait(self) -> None:
        self.any(False)

    def from_first(self, arrays: Sequence[_Array]) -> list[_Array]:
        """The first process's arrays. Each gives its own, of the same shapes and types."""
        if self.count == 1 or not arrays:
            return list(arrays)
        from jax.experimental import multihost_utils

        # They travel as bytes, which every device can add up and JAX does not narrow to 32 bits.
        own = [np.frombuffer(array.tobytes(), np.uint8) for array in arrays]
        arrived = multihost_utils.broadcast_one_to_all(own)
        return [
            np.asarray(data, np.uint8).view(like.dtype).reshape(like.shape)  # type: ignore[misc]
            for data, like in zip(arrived, arrays, strict=True)
        ]
