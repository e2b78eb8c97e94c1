"""Every call that the release took is still taken, with the same defaults."""

import importlib
import json
import operator
from pathlib import Path

import pytest

import estimator_heads as eh
from tests.released import names

RELEASED = json.loads((Path(__file__).with_name("fixtures") / "names.json").read_text())
POSITIONAL = "POSITIONAL_OR_KEYWORD"


def breaks(released, current):
    """The ways in which a call that fitted the `released` parameters may not fit the `current`."""
    positional = [[name for name, kind, _ in p if kind == POSITIONAL] for p in (released, current)]
    if positional[1][: len(positional[0])] != positional[0]:
        yield f"the order {positional[0]} became {positional[1]}"
    before, now = (
        {name: default for name, kind, default in parameters if not kind.startswith("VAR_")}
        for parameters in (released, current)
    )
    for name, default in before.items():
        if name not in now or default not in (now[name], "required"):
            yield f"{name}={default} became {now.get(name)}"
    if not any(kind == "VAR_POSITIONAL" for _, kind, _ in released):
        yield from (
            f"{name} is required" for name in now.keys() - before if now[name] == "required"
        )


def test_a_break_is_noticed():
    released = names.parameters(lambda a, b=1: None)
    changed = [lambda b, a=1: 0, lambda a, b=2: 0, lambda a: 0, lambda a, b=1, *, c: 0]
    assert all(list(breaks(released, names.parameters(function))) for function in changed)
    assert not list(breaks(released, names.parameters(lambda a, b=1, *, c=2: None)))


def test_public_names_keep_their_signatures():
    found = {}
    for path, released in RELEASED["signatures"].items():
        current = names.signature_of(operator.attrgetter(path)(eh))
        if released is not None:
            found[path] = list(breaks(released, current))
    assert {path: problems for path, problems in found.items() if problems} == {}


@pytest.mark.parametrize("name", RELEASED["options"])
def test_heads_keep_the_options_of_their_bases(name):
    kind = getattr(eh, name)
    own = {parameter: default for parameter, _, default in names.signature_of(kind)}
    assert (names.keyword_options(kind) | own).items() >= RELEASED["options"][name].items()


def test_public_names_import_from_their_released_modules():
    for path, module in RELEASED["modules"].items():
        name = path.rpartition(".")[2]
        assert getattr(importlib.import_module(module), name) is operator.attrgetter(path)(eh)


# These held the guessing that `keras_graph`, `optimizers` and `validation` have replaced.
DISSOLVED = {
    "compat.keras_layers",
    "runner.arguments",
    "runner.keras_graphs",
    "specs.optimizers",
    "specs.updates",
}


def test_the_released_modules_import():
    for module in RELEASED["contents"]:
        if (path := module.removeprefix("estimator_heads.")) not in DISSOLVED:
            assert importlib.import_module(module) is operator.attrgetter(path)(eh)
