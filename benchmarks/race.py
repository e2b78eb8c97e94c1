"""Times contenders in alternating rounds, once they have been shown to agree."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

HAS_ESTIMATOR = hasattr(tf, "estimator")
OURS, FLOOR = "ours", "floor"
_ROUND_SECONDS = 0.2
_PATIENCE_SECONDS = 100  # A contender that has used this up sits out the remaining rounds.
# The peers bin AUC at 200 thresholds, so theirs is an approximation of ours.
_TOLERANCE, _AUC_TOLERANCE = 1e-4, 5e-3


@dataclasses.dataclass
class Contender:
    """`answer` does the work once and gives its results by key; `seconds` times it.

    A floor that only starts a process has no `answer`.
    """

    answer: Callable[[], Mapping[Any, Any]] | None
    seconds: Callable[[], float]


@dataclasses.dataclass
class Race:
    """`contenders` has `OURS`, and may have a `FLOOR` and a peer.

    The goal is a speed-up over the peer, or else that ours takes at most `most_seconds`.
    """

    name: str
    goal: float | None
    contenders: dict[str, Contender]
    rounds: int = 15
    most_seconds: float | None = None

    def run(self) -> dict[str, list[float]]:
        self._check_answers()
        times = {name: [] for name in self.contenders}
        for turn in range(self.rounds):
            for name in list(times)[:: -1 if turn % 2 else 1]:
                if sum(times[name]) < _PATIENCE_SECONDS:
                    times[name].append(self.contenders[name].seconds())
        return times

    def _check_answers(self) -> None:
        ours = self.contenders[OURS].answer()
        for name, contender in self.contenders.items():
            if name == OURS or contender.answer is None:
                continue
            theirs = contender.answer()
            assert theirs, f"{self.name}: {name} gave no answer"
            for key, value in theirs.items():
                tolerance = _AUC_TOLERANCE if str(key).startswith("auc") else _TOLERANCE
                where = f"{self.name}: {name}, {key}"
                np.testing.assert_allclose(ours[key], value, tolerance, tolerance, err_msg=where)


def repeating(step: Callable[[], Any], results: Callable[[], Any] | None = None) -> Contender:
    """A contender that calls `step`, which gives the answer unless `results` does."""

    def answer() -> Any:
        returned = step()
        return returned if results is None else results()

    return Contender(answer, lambda: per_call(step))


def once(work: Callable[[], Mapping[Any, Any]]) -> Contender:
    """A contender for long work. The call that gives the answer is its first round too."""
    times = []

    def answer() -> Mapping[Any, Any]:
        start = time.perf_counter()
        results = work()
        times.append(time.perf_counter() - start)
        return results

    def seconds() -> float:
        if not times:
            answer()
        return times.pop()

    return Contender(answer, seconds)


def per_call(step: Callable[[], Any]) -> float:
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _ROUND_SECONDS:
        step()
        calls += 1
    return elapsed / calls


def spread(times: list[float]) -> float:
    """Half the range of the middle half of the rounds, as a share of their median."""
    low, high = np.percentile(times, [25, 75])
    return (high - low) / 2 / statistics.median(times)
