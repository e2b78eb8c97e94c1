"""Any two features together give eager Keras's result on one device, or else say why not."""

import functools
import itertools
import pickle
import re

import numpy as np
import pytest

from tests.clusters import Cluster, Task
from tests.combinations import factors, oracle
from tests.combinations.factors import SHARDS
from tests.stacks import HAS_JAX, child_environment

ROWS = factors.covering_array()
QUICK = list({(row.route, row.behaviour): row for row in ROWS if row.route != "workers"}.values())
PROGRAM = ("-m", "tests.combinations.task")
ROWS_A_PROCESS = 10


def has_no_plain_mean_on_shards(row):
    is_a_mean = row.loss == "declared" or row.reduction == "mean"
    is_on_shards = any(route in SHARDS for route, _ in row.routes)
    return is_on_shards and row.loss != "head" and (not is_a_mean or row.penalty == "sum_of_rows")


def has_a_reference_variable_for_keras(row):
    """Strategies and shards make every variable a resource."""
    is_plain = any(route in ("one", "towers") for route, _ in row.routes)
    return (
        is_plain and (row.behaviour, row.penalty) == ("v1", "collected") and row.optimizer != "v1"
    )


LIMITS = {
    "needs resource variables.*use_resource=True": has_a_reference_variable_for_keras,
    "no mean of the rows.*are averaged.*batch_mean": has_no_plain_mean_on_shards,
}
"""What a combination that cannot work is told, and which ones those are."""


def groups():
    """The rows that share a process."""
    runnable = [row for row in ROWS if HAS_JAX or row.route != "jax"]
    for behaviour, is_quick in itertools.product(("v1", "v2"), (False, True)):
        rows = [row for row in runnable if (row.behaviour, row in QUICK) == (behaviour, is_quick)]
        rows.sort(key=lambda row: row.route == "workers")
        for start in range(0, len(rows), ROWS_A_PROCESS):
            yield tuple(rows[start : start + ROWS_A_PROCESS])


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def run(group):
        folder = tmp_path_factory.mktemp("combinations")
        if on_workers := [row for row in group if row.route == "workers"]:
            with Cluster(folder, worker=2) as cluster:
                given = (*PROGRAM, folder, *on_workers)
                for worker in [cluster.start("worker", index, *given) for index in range(2)]:
                    worker.finish()
        Task([*PROGRAM, folder, *group], folder / "log", child_environment()).finish()
        return folder

    return run


@pytest.mark.parametrize(
    ("group", "row"),
    [
        pytest.param(group, row, id=str(row), marks=() if row in QUICK else pytest.mark.slow)
        for group in groups()
        for row in group
    ],
)
def test_a_combination_equals_eager_keras(group, row, folder_of):
    found, warned = pickle.loads((folder_of(group) / f"{row}.pickle").read_bytes())
    if told := [message for message, applies in LIMITS.items() if applies(row)]:
        said = "\n".join([*warned, found if isinstance(found, str) else ""])
        assert any(re.search(message, said) for message in told), said
        return
    assert not isinstance(found, str), found
    assert not warned
    expected, stored = oracle.outcome(row), list(found.stored)
    assert found.loss == pytest.approx(expected.loss, rel=2e-4)
    for wanted in expected.stored:
        alike = [place for place, each in enumerate(stored) if np.shape(each) == wanted.shape]
        nearest = min(alike, key=lambda place: np.abs(stored[place] - wanted).max())
        np.testing.assert_allclose(stored.pop(nearest), wanted, 0, 3e-4 * np.abs(wanted).max())


def test_every_two_features_meet():
    assert {pair for row in ROWS for pair in factors.pairs_of(row)} == factors.all_pairs()
