"""Checks the runner's arguments, and gives a user's functions those that they ask for."""

import inspect
import numbers
from collections.abc import Callable, Collection
from typing import Any

from estimator_heads.validation import argument_names


def call(function: Callable[..., Any], **offered: Any) -> Any:
    """Calls a function with those of `offered` that it names."""
    return function(**{name: offered[name] for name in argument_names(function) if name in offered})


def check_function(name: str, function: Any, offered: Collection[str]) -> None:
    """Raises unless `call` can call the function with the arguments that are `offered`."""
    if not callable(function):
        raise TypeError(f"{name} must be a function, got {function!r}.")
    try:
        call_with = dict.fromkeys(set(offered) & set(argument_names(function)))
        inspect.signature(function).bind(**call_with)
    except TypeError as error:
        raise ValueError(f"{name} may ask for any of {list(offered)}, got {error}.") from None


def check_number(name: str, value: Any, *, at_least: int) -> None:
    if value is not None and not (isinstance(value, numbers.Real) and float(value) >= at_least):
        raise ValueError(f"{name} must be a number that is at least {at_least}, got {value!r}.")


def refuse(name: str, value: Any, advice: str) -> None:
    """Raises if an argument that the runner cannot honour was given."""
    if value:
        raise ValueError(f"{name} is not supported, got {value!r}. {advice}")
