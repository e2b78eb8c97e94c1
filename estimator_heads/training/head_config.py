"""A head as JSON, for `.keras` files.

The config is `{"version": 1, "head": value}`. A value is null, a boolean, a number, a string, a
list of values, or an object with one of the tags that `_decode` reads. Saved files are kept for
years: a change that an older release would misread needs a new version, and every earlier version
must go on loading.
"""

import dataclasses
import enum
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from estimator_heads import heads, metrics
from estimator_heads.compat import keras_compat
from estimator_heads.heads.core.base import Head
from estimator_heads.heads.core.foreign import ForeignHead

VERSION = 1
_Named = TypeVar("_Named", bound=Callable[..., Any])


class UnsavableError(NotImplementedError):
    """A head that could not be restored. Keras takes this base class to mean "has no config"."""


def serializable(definition: _Named) -> _Named:
    """Lets `.keras` files name your own head class, metric class or function.

    The program that loads the file must run the same definition. Keras's
    `register_keras_serializable` serves as well, but refuses a class without `get_config`.

    Example:
        ```
        @serializable
        def absolute_error(labels, logits):
            return tf.abs(labels - logits)
        ```
    """
    name = getattr(definition, "__name__", "")
    if not name.isidentifier():
        raise ValueError(f"serializable takes a class or a named function, got {definition!r}.")
    tf.keras.utils.get_custom_objects()[f"estimator_heads.user>{name}"] = definition
    return definition


def serialize(head: Head) -> dict[str, Any]:
    return {"version": VERSION, "head": _encode(head, "head")}


def deserialize(config: Mapping[str, Any]) -> Head:
    if config.get("version") != VERSION:
        raise ValueError(
            f"This release of estimator-heads reads heads saved in version {VERSION}, "
            f"got {config.get('version')!r}. Upgrade it to load this model."
        )
    head: Head = _decode(config["head"])
    return head


def _encode(value: Any, where: str) -> Any:
    if isinstance(value, enum.Enum):
        return _call(type(value), [value.value], {}, where)
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, tf.DType):
        return {"dtype": value.name}
    if isinstance(value, list | range | type({}.keys()) | type({}.values())):
        return [_encode(entry, where) for entry in value]
    if type(value) is tuple:
        return {"tuple": _encode(list(value), where)}
    if isinstance(value, Mapping):
        return {"dict": _encode([list(item) for item in value.items()], where)}
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        dtype = array.dtype.name if array.dtype.kind in "biuf" else "object"
        return {"array": [dtype, _encode(array.tolist(), where)]}
    return _encode_object(value, where)


def _encode_object(value: Any, where: str) -> Any:
    if isinstance(value, ForeignHead):
        raise _refusal(where, "a head that is not an eh.Head", "Subclass eh.Head instead")
    if isinstance(value, Head):
        return _call(type(value), *value.constructor_arguments, where)
    if isinstance(value, Iterator):
        raise _refusal(where, "an iterator, which is used up", "Pass a list instead")
    if type(value).__name__ == "NumericColumn":
        return {"numeric_column": _encode(value._asdict(), where)}
    if keras_compat.is_keras(value, "Loss"):
        if type(value).__module__.split(".")[0] not in ("keras", "tf_keras"):
            return {"configured": [_name(type(value), where), _encode(value.get_config(), where)]}
        return {"keras_loss": [type(value).__name__, _encode(value.get_config(), where)]}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return _call(type(value), (), {name: getattr(value, name) for name in names}, where)
    if isinstance(value, metrics.Metric):
        if vars(value):
            raise _refusal(where, f"the state of {type(value).__name__}", "Make it a dataclass")
        return _call(type(value), (), {}, where)
    return {"name": _name(value, where)}


def _call(kind: type, args: Any, kwargs: Mapping[str, Any], where: str) -> dict[str, Any]:
    owner = kind.__name__
    positional = [_encode(value, f"argument {i} of {owner}") for i, value in enumerate(args, 1)]
    named = {key: _encode(value, f"the {key} of {owner}") for key, value in kwargs.items()}
    return {"call": [_name(kind, where), positional, named]}


def _decode(value: Any) -> Any:
    match value:
        case list():
            return [_decode(entry) for entry in value]
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case {"dtype": name}:
            return tf.as_dtype(name)
        case {"tuple": entries}:
            return tuple(_decode(entries))
        case {"dict": items}:
            return dict(_decode(items))
        case {"array": [dtype, entries]}:
            return np.array(_decode(entries), dtype)
        case {"numeric_column": fields}:
            return tf.feature_column.numeric_column(**_decode(fields))
        case {"keras_loss": [name, config]}:
            return tf.keras.losses.get({"class_name": name, "config": _decode(config)})
        case {"configured": [name, config]}:
            return _named(name).from_config(_decode(config))
        case {"call": [name, args, kwargs]}:
            return _named(name)(*_decode(args), **{k: _decode(v) for k, v in kwargs.items()})
        case {"name": name}:
            return _named(name)
        case dict():
            raise ValueError(f"The saved head holds an entry that is not understood: {value!r}.")
    return value


def _built_in() -> dict[str, Any]:
    """Our public classes by their public names, which outlast the layout of the source."""
    modules = {"eh": heads, "eh.metrics": metrics}
    public = {
        f"{prefix}.{name}": getattr(module, name)
        for prefix, module in modules.items()
        for name in module.__all__
    }
    kinds = (Head, metrics.Metric, metrics.Task, metrics.Kind)
    classes = {k: v for k, v in public.items() if isinstance(v, type) and issubclass(v, kinds)}
    links = {f"tf.math.{name}": getattr(tf.math, name) for name in ("exp", "sigmoid", "softplus")}
    return classes | links


def _name(definition: Any, where: str) -> str:
    known = _built_in() | tf.keras.utils.get_custom_objects()
    for name, candidate in known.items():
        if candidate is definition:
            return str(name)
    remedy = "Define it as a function or class, and decorate that with eh.training.serializable"
    raise _refusal(where, f"{definition!r}, which is not registered", remedy)


def _named(name: str) -> Any:
    found = _built_in().get(name) or tf.keras.utils.get_registered_object(name)
    if found is None:
        raise ValueError(
            f"The saved head needs {name!r}, which is not registered. "
            "Import the module that defines it before loading."
        )
    return found


def _refusal(where: str, what: str, remedy: str) -> UnsavableError:
    return UnsavableError(
        f"HeadModel cannot save {where}: it is {what}. {remedy}, or use save_weights."
    )
