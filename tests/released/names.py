"""Describes the public names and signatures of whichever `estimator_heads` is imported."""

import enum
import importlib
import inspect
import pkgutil

import estimator_heads as eh

NAMESPACES = ["", "export", "metrics", "training", "tpu", "early_stopping"]


def parameters(function):
    """`[name, kind, default]` for each parameter. A default that is no plain value is `...`."""

    def default(parameter):
        if parameter.default is parameter.empty:
            return "required"
        is_plain = isinstance(parameter.default, bool | int | float | str | tuple | None)
        return repr(parameter.default) if is_plain else "..."

    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, default(each)] for each in found]


def public_objects():
    for namespace in NAMESPACES:
        module = getattr(eh, namespace) if namespace else eh
        hooks = [name for name in vars(module) if name.endswith("_hook")]
        for name in getattr(module, "__all__", hooks):
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{namespace}.{name}".lstrip("."), value


def own_members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("estimator_heads")]
    return sorted({name for base in ours for name in vars(base) if not name.startswith("_")})


def signature_of(value):
    """The parameters of a function or constructor, and `None` for anything else."""
    if inspect.isfunction(value):
        return parameters(value)
    if not inspect.isclass(value) or issubclass(value, enum.Enum):
        return None
    constructors = [value.__init__, value.__new__]
    return next((parameters(each)[1:] for each in constructors if inspect.isfunction(each)), None)


def keyword_options(kind):
    """What a head's `**options` reach: the arguments of its bases that it does not fix itself."""
    required = {"n_classes": 3, "task_names": ["a"], "quantiles": [0.5], "power": 1.5}
    own = inspect.signature(kind.__init__).parameters
    given = {name: value for name, value in required.items() if name in own}
    accepted = {}
    for base in kind.__mro__[1:]:
        for name, parameter in inspect.signature(base.__init__).parameters.items():
            if parameter.default is parameter.empty or name in own:
                continue
            try:
                kind(**given, **{name: parameter.default})
            except TypeError:
                continue
            accepted[name] = repr(parameter.default)
    return accepted


def describe():
    signatures, modules, options = {}, {}, {}
    for path, value in public_objects():
        signatures[path], modules[path] = signature_of(value), value.__module__
        if inspect.isclass(value):
            for member in own_members(value):
                signatures[f"{path}.{member}"] = signature_of(getattr(value, member))
            if issubclass(value, eh.SingleHead) and not inspect.isabstract(value):
                options[path] = keyword_options(value)
    walked = pkgutil.walk_packages(eh.__path__, "estimator_heads.")
    contents = {
        info.name: sorted(
            name
            for name, value in vars(importlib.import_module(info.name)).items()
            if not name.startswith("_") and getattr(value, "__module__", None) == info.name
        )
        for info in walked
    }
    return {"signatures": signatures, "options": options, "modules": modules, "contents": contents}
