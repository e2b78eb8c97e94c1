"""The features that are combined, and a covering array in which every two of them meet."""

import random
from typing import NamedTuple

from allpairspy import AllPairs

ROUTES = ("one", "towers", "mirrored", "workers", "session", "jax", "keras", "keras_mirrored")
SHARDS = ("session", "jax")
FACTORS = {
    "route": ROUTES,
    "loss": ("head", "by_hand", "declared"),
    "reduction": ("mean", "sum", "weighted_mean", "weighted_sum"),
    "body": (
        "dense",
        "embedding",
        "recurrent",
        "shared",
        "half_frozen",
        "plain_variable",
        "normalized",
        "constrained",
    ),
    "penalty": ("none", "weights", "collected", "activity", "sum_of_rows"),
    "optimizer": (
        "sgd",
        "momentum",
        "adam",
        "clipped",
        "decayed",
        "scheduled",
        "v1",
        "by_pattern",
        "loss_scaled",
        "accumulating",
        "averaging",
    ),
    "restart": ("none", "more_devices", "on_one", "on_towers", "on_mirrored", "on_session"),
    "behaviour": ("v2", "v1"),
}


class Combination(NamedTuple):
    route: str
    loss: str
    reduction: str
    body: str
    penalty: str
    optimizer: str
    restart: str
    behaviour: str

    def __str__(self):
        return "-".join(self)

    @property
    def routes(self):
        """The route and the number of devices of each run, the last of which evaluates."""
        first = self.route, 1 if self.route in ("one", "keras") else 2
        if self.restart == "none":
            return [first]
        if self.restart == "more_devices":
            wider = {"one": "towers", "workers": "mirrored", "keras": "keras_mirrored"}
            return [first, (wider.get(self.route, self.route), 3)]
        return [first, (self.restart.removeprefix("on_"), 1 if self.restart == "on_one" else 3)]


def can_be_written(route=None, loss=None, optimizer=None, restart=None, behaviour=None, **others):
    """Whether there is such a program. Those that exist and cannot work are in `LIMITS`."""
    if route not in ("keras", "keras_mirrored"):
        return True
    # A `HeadModel` has a head and an eager optimizer, and its checkpoints are Keras's own.
    is_an_estimators = (restart or "").startswith("on_") or others.get("penalty") == "collected"
    return (
        loss in (None, "head") and optimizer != "v1" and behaviour != "v1" and not is_an_estimators
    )


def covering_array(seed=0):
    levels = [random.Random(seed).sample(each, len(each)) for each in FACTORS.values()]

    def is_allowed(row):
        return can_be_written(**dict(zip(FACTORS, row, strict=False)))

    rows = [Combination(*row) for row in AllPairs(levels, filter_func=is_allowed)]
    # With a filter the library may stop early, so each pair that it leaves gets a row.
    rng = random.Random(seed)
    while missing := sorted(all_pairs() - {pair for row in rows for pair in pairs_of(row)}):
        drawn = ({name: rng.choice(each) for name, each in FACTORS.items()} for _ in range(200))
        allowed = [row for each in drawn if can_be_written(**(row := each | dict(missing[0])))]
        candidates = [Combination(**row) for row in allowed]
        rows.append(max(candidates, key=lambda row: len(pairs_of(row).intersection(missing))))
    return rows


def pairs_of(combination):
    named = list(combination._asdict().items())
    return {(first, second) for place, first in enumerate(named) for second in named[place + 1 :]}


def all_pairs():
    levels = [[(name, level) for level in each] for name, each in FACTORS.items()]
    return {
        (first, second)
        for place, firsts in enumerate(levels)
        for seconds in levels[place + 1 :]
        for first in firsts
        for second in seconds
        if can_be_written(**dict([first, second]))
    }
