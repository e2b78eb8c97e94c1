"""`load_checkpoint`: the weights of an Estimator's checkpoint, in a Keras model."""

import collections
import re
from collections.abc import Collection, Mapping

import tensorflow as tf

from estimator_heads.checkpoints import finding, matching
from estimator_heads.checkpoints.matching import Entry, MismatchError
from estimator_heads.compat import keras_compat
from estimator_heads.keras_graph import former_names
from estimator_heads.keras_graph.stored_weights import StoredWeights
from estimator_heads.type_aliases import Layer, Path, Variable

_OWNER = "load_checkpoint"


def load_checkpoint(
    model: Layer, path: Path, mapping: Mapping[str, str] | None = None
) -> list[str]:
    """Fills a Keras model with the weights that an Estimator would predict with.

    A weight is found under its own name, or else under its layer's name and its own in any scope.
    If the checkpoint has moving averages from `use_ema`, those are loaded.

    Args:
        model: A Keras model or layer that has been built, such as a `HeadModel`.
        path: A checkpoint, a `model_dir`, whose newest checkpoint is read, or an export.
        mapping: For the name of a weight or of a layer, the name or scope that it has in the
            checkpoint.

    Returns:
        The names of the checkpoint's model weights that were not used, in order. The state of
        optimizers and metrics is not among them.

    Raises:
        ValueError: It lists each weight that is missing, ambiguous or of another shape or type.
            The model is then unchanged.

    Example:
        `load_checkpoint(model, "model_dir", {"hidden": "dnn/hiddenlayer_0"})`
    """
    if not keras_compat.is_keras(model, "Layer"):
        raise TypeError(f"{_OWNER}: model must be a Keras model or layer, got {model!r:.200}.")
    if not (weights := keras_compat.weights_so_far(model)) or not _is_built(model):
        raise ValueError(f"{_OWNER}: model must be built and have weights. Call it on a batch.")
    stored = StoredWeights(finding.checkpoint_at(path, f"{_OWNER}: path"))
    names = list(map(keras_compat.variable_name, weights))
    mapped = _mapped(names, mapping or {})
    found = _candidates(model, names, mapped, stored)
    keys = {name: keys[0] for name, keys in found.items() if len(keys) == 1}
    wanted = {
        name: _entry_of(weight)
        for name, weight in zip(names, weights, strict=True)
        if len(found[name]) < 2
    }
    there = {name: stored.entries[key] for name, key in keys.items() if key in stored.entries}
    unused = [key for key in stored.model_weights if key not in {*keys.values()}]
    if problems := _ambiguities(names, found, mapped) + matching.misfits(wanted, there):
        heading = f"{_OWNER}: the checkpoint {stored.path} does not fit the model:"
        advice = "Give the layers the checkpoint's names, or say which they have there in mapping."
        offer = f" No weight has taken {matching.brief_list(unused)}." if unused else ""
        raise MismatchError("\n  ".join([heading, *problems]) + f"\n{advice}{offer}")
    values = [stored.value(keys[name]) for name in names]  # Reading may fail, so it comes first.
    keras_compat.set_values(model, weights, values)
    keras_compat.refresh_normalization(model)
    return unused


def _is_built(model: Layer) -> bool:
    """A `HeadModel` may have its head's variables before its body has any."""
    return bool(getattr(model, "body", model).built)


def _entry_of(weight: Variable) -> Entry:
    return Entry(tf.TensorShape(weight.shape), keras_compat.tf_variable(weight).dtype)


def _mapped(names: list[str], mapping: Mapping[str, str]) -> dict[str, str]:
    """The stored name of each weight that `mapping` names, by itself or by a scope around it."""
    mapped: dict[str, str] = {}
    for own, stored in sorted(mapping.items(), key=lambda pair: len(pair[0])):  # The longest wins.
        pattern = re.compile(rf"(?:.*/)?{re.escape(own.removesuffix(':0'))}(/.*)?")
        if not (matches := [found for name in names if (found := pattern.fullmatch(name))]):
            raise ValueError(
                f"{_OWNER}: the keys of mapping must name the model's layers or weights, which are "
                f"{matching.brief_list(names)}, got {own!r}."
            )
        mapped |= {found[0]: stored.removesuffix(":0") + (found[1] or "") for found in matches}
    return mapped


def _candidates(
    model: Layer, names: list[str], mapped: Mapping[str, str], stored: StoredWeights
) -> dict[str, list[str]]:
    """For each weight, the stored names that fit it best."""
    claimed = {*mapped.values()}
    found = {name: [name] for name in names if name in stored.entries and name not in claimed}
    found |= {name: [key] for name, key in mapped.items()}
    unclaimed = set(stored.model_weights).difference(*found.values())
    former = former_names.of_weights(keras_compat.layers_within(model))
    for name in names:
        if name not in found:
            found[name] = _first_matches(_endings(name) + former.get(name, []), unclaimed)
    return found


def _endings(name: str) -> list[str]:
    """Patterns for a name in any scope, from all of it down to its layer's name and its own."""
    parts = name.split("/")
    starts = range(max(len(parts) - 1, 1))
    return ["(.*/)?" + re.escape("/".join(parts[start:])) for start in starts]


def _first_matches(patterns: list[str], keys: Collection[str]) -> list[str]:
    matches = (sorted(filter(re.compile(pattern).fullmatch, keys)) for pattern in patterns)
    return next(filter(None, matches), [])


def _ambiguities(
    names: list[str], found: Mapping[str, list[str]], mapped: Collection[str]
) -> list[str]:
    lines = [
        f"{name} is ambiguous, since {count} weights of the model have that name"
        for name, count in collections.Counter(names).items()
        if count > 1
    ]
    takers = collections.defaultdict(list)
    for name, keys in found.items():
        if len(keys) > 1:
            lines.append(f"{name} is ambiguous, since it could be {' or '.join(keys)}")
        elif keys and name not in mapped:
            takers[keys[0]].append(name)
    return lines + [
        f"{' and '.join(several)} are ambiguous, since each could be {key}"
        for key, several in takers.items()
        if len(several) > 1
    ]
