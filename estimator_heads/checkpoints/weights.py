"""Tells a model's weights from the state of its training, among the names in a checkpoint.

A checkpoint does not say what a variable is for, but each kind of optimizer names its slots in one
way. These belong to `dense/kernel`:

| Optimizer         | Slot                                                           |
|-------------------|----------------------------------------------------------------|
| v1, legacy Keras  | `dense/kernel/Adam`, `training/Adam/dense/kernel/m`            |
| Keras 2           | `Adam/m/dense/kernel`                                          |
| Keras 3           | `training/adam/dense_kernel_momentum`, beside `adam/iteration` |
"""

import itertools
import re
from collections.abc import Mapping

from estimator_heads.checkpoints.matching import Entry
from estimator_heads.compat import keras_optimizers

# Keras 2's names for slots, such as `m`.
_ROLES = {role for roles in keras_optimizers.SLOT_LISTS.values() for role in roles.split("|")}
_COUNTER = re.compile(r"(?:.*/)?([^/]+?)(?:_\d+)?/iteration(?:_\d+)?")
# The variables of Keras's own metrics that are no scalars.
_OF_A_METRIC = re.compile(
    r"((true|false)_(positives|negatives)|total_cm|intermediate_weights|(squared_)?sum|residual|count)"
    r"(_\d+)?"
)


def model_weights(stored: Mapping[str, Entry]) -> list[str]:
    """The names of the weights, trained or not, in order.

    A scalar counts only if it has a slot, since learning rates and running totals are scalars too.
    """
    owners = {name: _owner_of_slot(name, stored) for name in stored}
    with_slots = set(owners.values())
    optimizers = {found[1] for name in stored if (found := _COUNTER.fullmatch(name))}

    def is_a_weight(name: str) -> bool:
        *_, scope, own_name = ["", *name.split("/")]
        if owners[name] or re.sub(r"_\d+$", "", scope) in optimizers:
            return False
        is_an_array = bool(stored[name].shape.rank) and not _OF_A_METRIC.fullmatch(own_name)
        return bool(stored[name].dtype.is_floating) and (is_an_array or name in with_slots)

    return sorted(filter(is_a_weight, stored))


def _owner_of_slot(name: str, stored: Mapping[str, Entry]) -> str | None:
    """The variable that this one is named after, if it is a slot of the first two kinds."""
    parts = name.split("/")
    for start, stop in itertools.combinations(range(len(parts) + 1), 2):
        if (owner := "/".join(parts[start:stop])) == name or owner not in stored:
            continue
        if stop == len(parts):
            is_its_slot = parts[start - 1] in _ROLES
        else:
            is_its_slot = start == 0 or stored[name].fits(stored[owner])
        if is_its_slot:
            return owner
    return None
