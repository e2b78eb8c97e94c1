"""Tells a model's weights from the state of its training, among the names in a checkpoint.

A checkpoint does not say what a variable is for, but each kind of optimizer names its slots in one
way. These belong to `dense/kernel`:

| Optimizer         | Slot                                                           |
|-------------------|----------------------------------------------------------------|
| v1, legacy Keras  | `dense/kernel/Adam`, `training/Adam/dense/kernel/m`            |
| Keras 2           | `Adam/m/dense/kernel`                                          |
| Keras 3           | `training/adam/dense_kernel_momentum`, beside `adam/iteration` |
"""

import re
from collections.abc import Container, Mapping

from estimator_heads.checkpoints.matching import Entry
from estimator_heads.compat import keras_optimizers

_ROLES = "|".join(keras_optimizers.SLOT_LISTS.values()).split("|")
_COUNTER = re.compile(r"(?:.*/)?([^/]+?)(?:_\d+)?/iteration(?:_\d+)?")
_COUNTS_OF_A_METRIC = re.compile(r"((true|false)_(posi|nega)tives|total_cm|total|count)(_\d+)?")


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
        is_an_array = bool(stored[name].shape.rank) and not _COUNTS_OF_A_METRIC.fullmatch(own_name)
        return bool(stored[name].dtype.is_floating) and (is_an_array or name in with_slots)

    return sorted(filter(is_a_weight, stored))


def _owner_of_slot(name: str, stored: Container[str]) -> str | None:
    """The variable whose name is a part of this one's, if there is one."""
    parts = name.split("/")
    for start in range(len(parts)):
        follows_a_role = start > 0 and parts[start - 1] in _ROLES
        for stop in range(len(parts) - (not follows_a_role), start, -1):
            if (owner := "/".join(parts[start:stop])) in stored:
                return owner
    return None
