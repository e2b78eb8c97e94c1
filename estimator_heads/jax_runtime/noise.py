"""Makes the random ops of a step functions of a key.

TensorFlow lowers them all to `stablehlo.rng`, which takes no seed. Each becomes a call of
`jax.random` instead, keyed by the step's key, the op's name, and the turn of each loop around it.
"""

import collections
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from estimator_heads.jax_runtime import editing, tensor_types

_GENERATOR = "threefry2x32"  # It is named, so that the program's own choice changes no result.
KEY = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0, impl=_GENERATOR)))
"""The shape and type of a key."""


def first_key(seed: int) -> jax.Array:
    return jax.random.key_data(jax.random.key(seed, impl=_GENERATOR))


def folded(key: jax.Array, *numbers: jax.Array) -> jax.Array:
    """A key of its own for each sequence of numbers."""
    wrapped = jax.random.wrap_key_data(key, impl=_GENERATOR)
    for number in numbers:
        wrapped = jax.random.fold_in(wrapped, number.astype(np.uint32))
    return jax.random.key_data(wrapped)


class Rekeying:
    """Replaces the random ops of one module.

    Args:
        same_noise_as: As in `LoweredStep`.
    """

    def __init__(
        self, module: ir.Module, same_noise_as: Mapping[str, str], is_for_a_cpu: bool
    ) -> None:
        self._is_for_a_cpu = is_for_a_cpu
        self._module, self._same_noise_as = module, same_noise_as
        self._draws_by_name: collections.Counter[str] = collections.Counter()
        self._functions: dict[object, str] = {}

    def rekey(self, block: ir.Block, key: ir.Value, turns: Sequence[ir.Value] = ()) -> None:
        """Has a block, which is inside loops at these `turns`, draw from a key."""
        for op in editing.ops_of(block):
            if op.name == "stablehlo.rng":
                self._replace_draw(op, key, turns)
            elif any(map(_draws, blocks := editing.blocks_of(op))):
                is_a_loop = op.name == "stablehlo.while"
                for inner in editing.blocks_of(_with_a_counter(op)) if is_a_loop else blocks:
                    own_turn = list(inner.arguments)[-1:] if is_a_loop else []
                    self.rekey(inner, key, [*turns, *own_turn])

    def _replace_draw(self, op: ir.Operation, key: ir.Value, turns: Sequence[ir.Value]) -> None:
        name = editing.tensorflow_name(op)
        self._draws_by_name[name] += 1  # A shuffle, for one, draws several times.
        stream = f"{self._same_noise_as.get(name, name)}:{self._draws_by_name[name]}"
        is_normal = "NORMAL" in str(op.attributes["rng_distribution"])
        result = tensor_types.array_of(op.result.type)
        with ir.InsertionPoint(op):
            number = mlir.ir_constant(np.uint32(zlib.crc32(stream.encode())))
            arguments = [op.operands[0], op.operands[1], key, number, *turns]
            sample = _sampler(result, is_normal)
            sample = _unfused(sample) if self._is_for_a_cpu else sample
            function = self._function(sample, arguments, (result, is_normal))
            editing.replace(op, func.CallOp([op.result.type], function, arguments).results)

    def _function(
        self, python: Callable[..., jax.Array], arguments: Sequence[ir.Value], kind: object
    ) -> str:
        """The name of a JAX function within the module. Each kind is added once."""
        if (kind, len(arguments)) not in self._functions:
            traced = jax.jit(python).trace(
                *(tensor_types.array_of(each.type) for each in arguments)
            )
            # The form for a TPU has only plain ops, which XLA fuses on any device.
            text = traced.lower(lowering_platforms=("tpu",)).as_text()
            name = mlir.merge_mlir_modules(self._module, "draw", ir.Module.parse(text))
            self._functions[kind, len(arguments)] = name
        return self._functions[kind, len(arguments)]


def _sampler(result: jax.ShapeDtypeStruct, is_normal: bool) -> Callable[..., jax.Array]:
    def sample(a: jax.Array, b: jax.Array, key: jax.Array, *numbers: jax.Array) -> jax.Array:
        """`a` and `b` are the mean and the deviation, or else the bounds."""
        own = jax.random.wrap_key_data(folded(key, *numbers), impl=_GENERATOR)
        if is_normal:
            return a + b * jax.random.normal(own, result.shape, result.dtype)
        if np.issubdtype(result.dtype, np.integer):
            # The range may wrap around: a shuffle asks for all integers as those from 0 to -1.
            unsigned = np.dtype(f"uint{8 * result.dtype.itemsize}")
            span = (b - a).astype(unsigned)
            return a + jax.random.randint(own, result.shape, 0, span, unsigned).astype(result.dtype)
        return jax.random.uniform(own, result.shape, result.dtype, a, b)

    return sample


def _unfused(sample: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Fused into an argmax, a draw takes minutes to compile for a CPU. A branch prevents that."""

    def in_a_branch(a: jax.Array, b: jax.Array, key: jax.Array, *numbers: jax.Array) -> jax.Array:
        # The branches draw the same, but XLA cannot tell which of them will run.
        draw = functools.partial(sample, a, b, key, *numbers)
        return jax.lax.cond(key[0] > 0, draw, draw)

    return in_a_branch


def _draws(block: ir.Block) -> bool:
    return any(op.name == "stablehlo.rng" for op in editing.nested_ops(block))


def _with_a_counter(loop: ir.Operation) -> ir.Operation:
    """Replaces a loop by one whose last value counts its turns."""
    with ir.InsertionPoint(loop):
        zero, one = mlir.ir_constant(np.uint32(0)), mlir.ir_constant(np.uint32(1))
        start = [*loop.operands, zero]
        counting = stablehlo.WhileOp([each.type for each in start], start).operation
    for block, region in zip(editing.blocks_of(loop), counting.regions, strict=True):
        block.append_to(region)
        block.add_argument(zero.type, loop.location)
    _, body = editing.blocks_of(counting)
    with ir.InsertionPoint.at_block_begin(body):
        next_turn = stablehlo.add(list(body.arguments)[-1], one)
    editing.set_returned(body, [*editing.returned_by(body), next_turn])
    editing.replace(loop, list(counting.results)[:-1])
    return counting
