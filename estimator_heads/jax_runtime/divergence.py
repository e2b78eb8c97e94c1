"""Finds the values of a step that can differ between shards.

A sum over all shards is the same in each of them. So a value can differ only if it depends, with no
such sum on the way, on a shard's own rows, index or noise.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from jax.extend.mlir import ir

from estimator_heads.jax_runtime import editing
from estimator_heads.jax_runtime.step import LoweredStep

Sources: TypeAlias = int
"""A set of the step's arguments, with one bit for each."""


_INDEX: Sources = 1
"""The first argument. Noise counts as coming from it too, since it is keyed by the index."""


class Divergence(NamedTuple):
    """How the shards' copies of the variables part ways in a step. They go by their positions.

    Attributes:
        variables: Those that may end up different in each shard.
        from_own_rows: Those of them that are written from a shard's own rows.
        affects_results: Whether any of them affects what a shard sums or sends in the next step.
        sums_in_branches: The names of the sums that some shards may skip, while others wait.
    """

    variables: list[int]
    from_own_rows: list[int]
    affects_results: bool
    sums_in_branches: list[str]


def find(step: LoweredStep, body: ir.Block) -> Divergence:
    """Follows the data through the body of a step whose calls are all inlined."""
    flow, first_variable = _Flow(body), 1 + step.batch_count + step.fed_count
    rows = _sources(range(1, 1 + step.batch_count))
    sent, written = flow.results[: step.sent_count], flow.results[step.sent_count :]
    diverging: Sources = 0
    while True:  # A variable also diverges if it is computed from one that does.
        variables = [
            i for i, sources in enumerate(written) if sources & (_INDEX | rows | diverging)
        ]
        if diverging == (more := _sources(first_variable + i for i in variables)):
            break
        diverging = more
    return Divergence(
        variables,
        from_own_rows=[i for i, sources in enumerate(written) if sources & rows],
        affects_results=bool(diverging & _union([flow.summed, *sent, *flow.conditions.values()])),
        sums_in_branches=[name for name, each in flow.conditions.items() if each & (_INDEX | rows)],
    )


def _sources(positions: Iterable[int]) -> Sources:
    return _union(1 << position for position in positions)


def _union(sets: Iterable[Sources]) -> Sources:
    return functools.reduce(operator.or_, sets, 0)


class _Flow:
    """Which arguments each value of a function depends on, short of a sum over all shards.

    Attributes:
        results: For each result, what it depends on.
        summed: What the sums across shards are computed from.
        conditions: For each sum, by its name, what decides whether and how often it runs.
    """

    def __init__(self, body: ir.Block) -> None:
        self._of: dict[ir.Value, Sources] = {}
        self.summed: Sources = 0
        self.conditions: dict[str, Sources] = {}
        self.results = self._through(body, [1 << i for i in range(len(body.arguments))], 0)

    def _through(
        self, block: ir.Block, arguments: Sequence[Sources], condition: Sources
    ) -> list[Sources]:
        self._of.update(zip(block.arguments, arguments, strict=True))
        for op in editing.ops_of(block):
            operands = [self._of[each] for each in op.operands]
            self._of.update(zip(op.results, self._results(op, operands, condition), strict=True))
        return [self._of[each] for each in editing.returned_by(block)]

    def _results(
        self, op: ir.Operation, operands: list[Sources], condition: Sources
    ) -> list[Sources]:
        if op.name == "stablehlo.while":
            return self._after_loop(op, operands, condition)
        if op.name in ("stablehlo.if", "stablehlo.case"):
            (choice,) = operands
            branches = [self._through(b, [], condition | choice) for b in editing.blocks_of(op)]
            return [choice | _union(values) for values in zip(*branches, strict=True)]
        if op.name == "stablehlo.rng":
            return [_INDEX]
        if op.name == "stablehlo.all_reduce":
            self.summed |= _union(operands)
            name = editing.tensorflow_name(op)
            self.conditions[name] = self.conditions.get(name, 0) | condition
            if op.attributes["replica_groups"].type.shape[0] == 1:
                return [0] * len(op.results)
        return [_union(operands)] * len(op.results)

    def _after_loop(
        self, loop: ir.Operation, carried: list[Sources], condition: Sources
    ) -> list[Sources]:
        """Repeats the body until another turn would add no dependency."""
        test, body = editing.blocks_of(loop)
        goes_on: Sources = 0
        while True:
            (tested,) = self._through(test, carried, condition | goes_on)
            turned = self._through(body, carried, condition | tested)
            wider = [old | new | tested for old, new in zip(carried, turned, strict=True)]
            if (wider, tested) == (carried, goes_on):
                return carried
            carried, goes_on = wider, tested
