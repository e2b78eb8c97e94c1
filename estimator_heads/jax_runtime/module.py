"""Makes TensorFlow's StableHLO a function that JAX can call inside `shard_map`."""

from collections.abc import Sequence

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.extend.mlir.passmanager import PassManager
from jax.interpreters import mlir

from estimator_heads.jax_runtime import convolutions, divergence, editing, noise, tensor_types
from estimator_heads.jax_runtime.step import LoweredStep

_DEVICE_TO_DEVICE = 1  # A kind of channel, in StableHLO's numbering.
_SETS_A_SIZE = "stablehlo.set_dimension_size"


class Module:
    """A lowered step. Making one only reads it, and starts none of JAX's devices.

    Attributes:
        batch: The shapes and types of a shard's batch. `fed`, `state` and `sent` are alike.
        unfixed_results: The positions of the `sent` tensors whose size depends on the data.
        has_unfixed_shapes: Whether the size of any value inside it does.
        windows_on_unfixed: The names of the ops that slide a window over such a value. JAX's XLA
            gets those wrong, or crashes on them.
        slices_of_unfixed: Those of the ops that drop the first entries of such an axis.
        divergence: How the shards part ways.
    """

    def __init__(self, step: LoweredStep) -> None:
        self.step = step
        with mlir.make_ir_context():
            module = ir.Module.parse(step.module)
            body = _main(module).entry_block
            editing.inline_calls(module, body)
            PassManager.parse("builtin.module(symbol-dce)").run(module.operation)
            self._bytecode = mlir.module_to_bytecode(module)
            arguments = map(tensor_types.array_of, body.arguments.types[1:])
            self.batch, self.fed, self.state = (
                [next(arguments) for _ in range(count)]
                for count in (step.batch_count, step.fed_count, step.state_count)
            )
            sent = editing.returned_by(body)[: step.sent_count]
            self.sent = [tensor_types.array_of(each.type) for each in sent]
            self.unfixed_results = [i for i, each in enumerate(sent) if _is_unfixed(each)]
            resizing = [op for op in editing.nested_ops(body) if op.name == _SETS_A_SIZE]
            self.has_unfixed_shapes = any(_is_unfixed(op.result) for op in resizing)
            unfixed = [op for op in editing.nested_ops(body) if any(map(_is_unfixed, op.operands))]
            name = editing.tensorflow_name
            self.windows_on_unfixed = [name(op) for op in unfixed if _has_a_window(op)]
            self.slices_of_unfixed = [name(op) for op in unfixed if _starts_within_unfixed(op)]
            self.divergence = divergence.find(step, body)

    def __call__(
        self,
        index: jax.Array,
        batch: Sequence[jax.Array],
        fed: Sequence[jax.Array],
        state: Sequence[jax.Array],
        key: jax.Array,
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """One shard's step, while JAX traces. Returns what it sends, and the new state."""
        results = _call.bind(index, *batch, *fed, *state, key, module=self)
        return results[: len(self.sent)], results[len(self.sent) :]

    def for_shard_map(self, is_for_a_cpu: bool) -> ir.Module:
        """The module in the current MLIR context, with a key as one more argument."""
        module = ir.Module.parse(self._bytecode)
        main = _main(module)
        body = main.entry_block
        for number, op in enumerate(editing.nested_ops(body), 1):
            if op.name == "mhlo.copy":  # StableHLO has no such op, and needs none.
                editing.replace(op, list(op.operands))
            elif op.name == "stablehlo.convolution" and is_for_a_cpu:
                convolutions.put_features_last(op)
            elif op.name == "stablehlo.all_reduce":
                # TensorFlow sums over replicas, while `shard_map` makes partitions of one replica.
                channel = stablehlo.ChannelHandle.get(number, _DEVICE_TO_DEVICE)
                op.attributes["channel_handle"] = channel
                op.attributes["use_global_device_ids"] = ir.UnitAttr.get()
        key = body.add_argument(tensor_types.type_of(noise.KEY), main.location)
        signature = ir.FunctionType.get(body.arguments.types, main.type.results)
        main.attributes["function_type"] = ir.TypeAttr.get(signature)
        noise.Rekeying(module, self.step.same_noise_as, is_for_a_cpu).rekey(body, key)
        return module


def _main(module: ir.Module) -> func.FuncOp:
    return ir.SymbolTable(module.operation)["main"]


def _is_unfixed(value: ir.Value) -> bool:
    """Whether its size has only a bound, like that of what `tf.boolean_mask` gives."""
    return isinstance(value.type, ir.RankedTensorType) and not value.type.has_static_shape


def _has_a_window(op: ir.Operation) -> bool:
    if op.name == "stablehlo.custom_call":
        return "Convolution" in str(op.attributes["call_target_name"])
    return op.name.partition(".")[2] in ("reduce_window", "select_and_scatter", "convolution")


def _starts_within_unfixed(op: ir.Operation) -> bool:
    if op.name != "stablehlo.slice":
        return False
    is_unfixed = ir.RankedTensorType(op.operands[0].type).is_dynamic_dim
    return any(start and is_unfixed(i) for i, start in enumerate(op.attributes["start_indices"]))


def _result_types(*arguments: object, module: Module) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(each.shape, each.dtype) for each in (*module.sent, *module.state)]


def _lower(
    context: mlir.LoweringRuleContext, *arguments: ir.Value, module: Module
) -> Sequence[ir.Value]:
    outer = context.module_context
    inner = module.for_shard_map(is_for_a_cpu="cpu" in outer.platforms)
    results = _main(inner).type.results
    name = mlir.merge_mlir_modules(outer.module, "step", inner, dst_symtab=outer.symbol_table)
    return list(func.CallOp(results, ir.FlatSymbolRefAttr.get(name), list(arguments)).results)


_call = Primitive("tensorflow_step")
_call.multiple_results = True
_call.def_abstract_eval(_result_types)
mlir.register_lowering(_call, _lower)
