"""The two ways in which the library changes another's objects: for a block, or for good."""

import contextlib
import contextvars
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Function = Callable[..., Any]
_T = TypeVar("_T")

PATCHES: list[tuple[object, str]] = []
"""The owner and name of every attribute that `patch` has changed."""


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives an attribute another value for the length of a block."""
    had_its_own, original = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if had_its_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[_T], value: _T) -> Iterator[None]:
    """Gives a context variable a value for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def around(original: Function, wrapper: Function) -> Function:
    """A function that looks like `original`, and calls `wrapper(original, ...)`."""

    @functools.wraps(original)
    def wrapped(*args: object, **kwargs: object) -> object:
        return wrapper(original, *args, **kwargs)

    return wrapped


def patch(owner: object, name: str, wrapper: Function) -> None:
    """Puts `wrapper` around a module's function, or a class's method or property, for good."""
    found = inspect.getattr_static(owner, name, None)
    if isinstance(found, property):
        set_for_good(owner, name, found.getter(around(found.__get__, wrapper)))
        return
    wrapped = around(original := getattr(owner, name), wrapper)
    # Keras reads signatures with `getfullargspec`, which does not follow `functools.wraps`.
    if not hasattr(original, "__wrapped__"):
        wrapped.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    set_for_good(owner, name, wrapped)


def patch_object(owner: object, name: str, wrapper: Function) -> None:
    """Puts `wrapper` around one object's method, whichever subclass defines it."""
    if name in vars(owner):
        vars(owner)[name] = around(vars(owner)[name], wrapper)
        return

    def bind(method: Function, this: object, /, *args: object, **kwargs: object) -> object:
        return wrapper(types.MethodType(method, this), *args, **kwargs)

    # Unlike a closure, a bound method follows its object through `copy.deepcopy`.
    vars(owner)[name] = types.MethodType(around(getattr(type(owner), name), bind), owner)


def rebound_patches(owner: object, copy: object) -> dict[str, Function]:
    """The methods that `patch_object` has given an object, for a shallow copy of it."""
    methods = {k: v for k, v in vars(owner).items() if isinstance(v, types.MethodType)}
    return {
        name: types.MethodType(method.__func__, copy)
        for name, method in methods.items()
        if method.__self__ is owner and hasattr(type(owner), name)
    }


def set_for_good(owner: object, name: str, value: object) -> None:
    setattr(owner, name, value)
    PATCHES.append((owner, name))
