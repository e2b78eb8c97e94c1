"""Prints `reference.md`, from the public names' signatures and docstrings."""

import inspect

import estimator_heads as eh

INTRODUCTION = """\
# Reference

Each public name, with the start of its docstring and its arguments, of which those after `*` go by
keyword. `help(eh.MultiClassHead)` and its like give the rest: defaults, shapes, results and an
example. `eh.contrib` holds [the names of `tf.contrib`](migration.md) that old programs need.
`make reference` writes this page from the code.
"""

# The names of `eh` itself are grouped by the part of the library that defines them.
SECTIONS = {
    "Heads": ("heads", "comparing"),
    "Specs": ("specs",),
    "The runner": ("runner", "legacy"),
    "Towers": ("replicated", "distribute", "tower_check"),
    "TPU programs": ("tpu",),
    "Canned models": ("models", "leaving"),
}
MODULES = ["metrics", "export", "training", "early_stopping", "tpu", "plots"]
CLASSES_WITH_METHODS = (eh.Head, eh.Estimator)


def public_names(module):
    """What a module exports, less other modules."""
    values = {name: getattr(module, name) for name in sorted(module.__all__)}
    return {name: value for name, value in values.items() if not inspect.ismodule(value)}


def public_methods(cls):
    members = inspect.getmembers(cls, inspect.isfunction)
    return {name: method for name, method in members if not name.startswith("_")}


def arguments(value):
    """The names of the arguments or, for a class that only holds constants, of those."""
    if len(constants := [name for name in vars(value) if name.isupper()]) > 1:
        return "constants: " + ", ".join(constants)
    named = [
        each.replace(annotation=each.empty, default=each.empty)
        for each in inspect.signature(value).parameters.values()
        if each.name != "self" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    return str(inspect.Signature(named))[1:-1].replace("*", r"\*")


def row(name, value):
    summary = " ".join(inspect.getdoc(value).split("\n\n")[0].split()).replace("|", r"\|")
    return f"| `{name}` | {summary} | {arguments(value)} |"


def section(title, names):
    yield f"\n## {title}\n\n| Name | What it does | Arguments |\n|---|---|---|"
    for name, value in names.items():
        yield row(name, value)
        if value in CLASSES_WITH_METHODS:
            yield from (row(f"{name}.{key}", each) for key, each in public_methods(value).items())


def page():
    lines, top = [INTRODUCTION.rstrip()], public_names(eh)
    for title, parts in SECTIONS.items():
        names = {name: each for name, each in top.items() if each.__module__.split(".")[1] in parts}
        lines += section(title, names)
    for module in MODULES:
        names = public_names(getattr(eh, module))
        others = {name: each for name, each in names.items() if each not in top.values()}
        lines += section(f"`eh.{module}`", others)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
