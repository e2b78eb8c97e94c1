"""Which function or class a saved head gets when several have one name."""

import dataclasses
import importlib
import json
import runpy
import sys

import numpy as np
import pytest
import tensorflow as tf

import estimator_heads as eh
from estimator_heads.training import head_config, registry

pytestmark = [pytest.mark.tf_keras, pytest.mark.filterwarnings("error::RuntimeWarning")]

SOURCE = """
import estimator_heads as eh

POWER = {power}

@eh.training.serializable
def loss(labels, logits):
    return (labels - logits) ** POWER

@eh.training.serializable
class Head(eh.RegressionHead):
    def unreduced_loss(self, labels, logits):
        return (labels - logits) ** POWER

def make(power):
    @eh.training.serializable
    def closure(labels, logits):
        return (labels - logits) ** power
    return closure

made = make(POWER)
config = eh.training.head_config.serialize(eh.RegressionHead(loss_fn=loss))
"""
RELEASED_CONFIG = {
    "version": 1,
    "head": {"call": ["eh.RegressionHead", [], {"loss_fn": {"name": "estimator_heads.user>loss"}}]},
}
HEADS = {
    "function": lambda module: eh.RegressionHead(loss_fn=module.loss),
    "class": lambda module: module.Head(),
    "closure": lambda module: eh.RegressionHead(loss_fn=module.made),
}
each_kind = pytest.mark.parametrize("head_of", HEADS.values(), ids=HEADS)


class Program:
    """Imports and runs `squares.py` and `cubes.py`, which define the same names."""

    def __init__(self, directory):
        self.directory = directory
        (directory / "squares.py").write_text(SOURCE.format(power=2))
        (directory / "cubes.py").write_text(SOURCE.format(power=3))

    def restart(self):
        registry._entries_by_name.clear()
        for name in ("squares", "cubes"):
            sys.modules.pop(name, None)

    def load(self, name):
        return importlib.import_module(name)

    def run(self, name):
        """The config that the file saves as a script."""
        return runpy.run_path(str(self.directory / f"{name}.py"), run_name="__main__")["config"]


@pytest.fixture(autouse=True)
def program(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_entries_by_name", {})
    program = Program(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield program
    program.restart()


def saved(head):
    return json.loads(json.dumps(head_config.serialize(head)))


def loss_of(config):
    """The loss of an error of 2."""
    return float(head_config.deserialize(config).loss([[2.0]], [[0.0]]))


@each_kind
def test_modules_tell_one_name_apart(program, head_of):
    before_the_other = saved(head_of(squares := program.load("squares")))
    cubes = program.load("cubes")
    configs = [before_the_other, saved(head_of(squares)), saved(head_of(cubes))]
    assert [loss_of(config) for config in configs] == [4, 4, 8]
    program.restart()
    program.load("cubes")
    program.load("squares")
    assert [loss_of(config) for config in configs] == [4, 4, 8]


def test_qualified_names_tell_one_name_apart():
    class Square:
        @staticmethod
        @eh.training.serializable
        def loss(labels, logits):
            return (labels - logits) ** 2

    @eh.training.serializable
    def loss(labels, logits):
        return (labels - logits) ** 3

    assert [loss_of(saved(eh.RegressionHead(loss_fn=f))) for f in (Square.loss, loss)] == [4, 8]


def test_a_name_that_was_shared_never_gets_the_other_definition(program):
    program.load("cubes")
    config = program.load("squares").config
    program.restart()
    program.load("cubes")
    with pytest.raises(ValueError, match=r"squares\.loss', which is not registered"):
        loss_of(config)


def test_a_definition_that_moved_loads_with_a_warning(program):
    config = program.load("squares").config
    program.restart()
    program.load("cubes")
    with pytest.warns(RuntimeWarning, match=r"names squares\.loss.* gets cubes\.loss"):
        assert loss_of(config) == 8


def test_a_unique_name_is_written_as_the_release_reads_it(program):
    config = program.load("squares").config
    del config["head"]["call"][2]["loss_fn"]["origin"]
    assert config == RELEASED_CONFIG


def test_a_released_file_loads_until_its_name_is_ambiguous(program):
    squares = program.load("squares")
    assert loss_of(RELEASED_CONFIG) == 4
    program.load("cubes")
    with pytest.raises(ValueError, match=r"user>loss.*squares\.loss and cubes\.loss.*custom_obj"):
        loss_of(RELEASED_CONFIG)
    with tf.keras.utils.custom_object_scope({"estimator_heads.user>loss": squares.loss}):
        assert loss_of(RELEASED_CONFIG) == 4


@pytest.mark.parametrize("beside_another", [False, True])
@pytest.mark.parametrize("from_script", [False, True])
def test_a_script_and_its_module_read_each_others_files(program, from_script, beside_another):
    config = program.run("squares") if from_script else program.load("squares").config
    program.restart()
    (program.load if from_script else program.run)("squares")
    if beside_another:
        program.run("cubes")
    assert loss_of(config) == 4


def test_a_scripts_definition_may_move_to_any_module(program):
    config = program.run("squares")
    program.restart()
    program.load("cubes")
    assert loss_of(config) == 8


def test_a_script_that_is_also_imported_is_one_definition(program):
    program.run("squares")
    program.load("squares")
    assert loss_of(RELEASED_CONFIG) == 4


@each_kind
def test_a_reloaded_module_replaces_its_definitions(program, head_of):
    module = program.load("squares")
    config = saved(earlier_head := head_of(module))
    importlib.reload(module)
    assert loss_of(config) == loss_of(saved(earlier_head)) == 4
    (program.directory / "squares.py").write_text(SOURCE.format(power="2 + 2"))
    importlib.reload(module)
    assert loss_of(config) == loss_of(saved(head_of(module))) == 16


def test_a_notebook_cell_may_run_twice():
    namespace = {"__name__": "__main__"}
    for _ in range(2):
        exec(SOURCE.format(power=2), namespace)
    assert loss_of(namespace["config"]) == loss_of(saved(namespace["Head"]())) == 4


def with_closure(power):
    powers = np.array([power], np.float32)

    @eh.training.serializable
    def power_loss(labels, logits):
        return (labels - logits) ** powers

    return eh.RegressionHead(loss_fn=power_loss)


def with_branches(power):
    if power == 2:

        def power_loss(labels, logits):
            return (labels - logits) ** 2
    else:

        def power_loss(labels, logits):
            return (labels - logits) ** 3

    return eh.RegressionHead(loss_fn=eh.training.serializable(power_loss))


def with_class(power):
    @eh.training.serializable
    class PowerHead(eh.RegressionHead):
        exponent = power

        def unreduced_loss(self, labels, logits):
            return super().unreduced_loss(labels, logits) ** (self.exponent / 2)

    return PowerHead()


def with_dataclass(power):
    @eh.training.serializable
    @dataclasses.dataclass(frozen=True)
    class PowerLoss:
        scale: float = 1.0

        def __call__(self, labels, logits):
            return self.scale * (labels - logits) ** power

    return eh.RegressionHead(loss_fn=PowerLoss())


@pytest.mark.parametrize("make", [with_closure, with_branches, with_class, with_dataclass])
def test_products_of_one_factory_are_refused_once_they_differ(make):
    first, equal = make(2), make(2)
    config = saved(first)
    assert loss_of(config) == loss_of(saved(equal)) == 4
    for head in (make(3), first):
        with pytest.raises(NotImplementedError, match=rf"ambiguous.*{make.__name__}.*__name__"):
            saved(head)
    with pytest.raises(ValueError, match=rf"ambiguous.*{make.__name__}"):
        loss_of(config)


def test_products_with_names_of_their_own_are_told_apart():
    def make(power):
        def loss(labels, logits):
            return (labels - logits) ** power

        loss.__name__ = f"loss_{power}"
        return eh.RegressionHead(loss_fn=eh.training.serializable(loss))

    assert [loss_of(saved(head)) for head in (make(2), make(3))] == [4, 8]


def test_a_keras_file_keeps_its_own_loss(program, tmp_path):
    body = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1)])
    head = eh.RegressionHead(loss_fn=program.load("squares").loss)
    eh.training.HeadModel(body, head).save(tmp_path / "model.keras")
    program.load("cubes")
    loaded = tf.keras.models.load_model(tmp_path / "model.keras")
    assert float(loaded.head.loss([[2.0]], [[0.0]])) == 4
