"""Small edits of an MLIR module, which its Python bindings leave to their user."""

from collections.abc import Iterator, Sequence

from jax.extend.mlir import ir


def blocks_of(op: ir.Operation) -> list[ir.Block]:
    """The bodies of a function, loop or branch. Any other op has none, or only a small lambda."""
    return [block for region in op.regions for block in region.blocks]


def ops_of(block: ir.Block) -> list[ir.Operation]:
    """A list, so that the block can be edited while its ops are visited."""
    return [op.operation for op in block.operations]


def nested_ops(block: ir.Block) -> Iterator[ir.Operation]:
    for op in ops_of(block):
        for inner in blocks_of(op):
            yield from nested_ops(inner)
        yield op


def returned_by(block: ir.Block) -> list[ir.Value]:
    return list(block.operations[len(block.operations) - 1].operands)


def set_returned(block: ir.Block, values: Sequence[ir.Value]) -> None:
    last = block.operations[len(block.operations) - 1].operation
    ir.Operation.create(last.name, operands=values, ip=ir.InsertionPoint(last))
    last.erase()


def replace(op: ir.Operation, results: Sequence[ir.Value]) -> None:
    """Removes an op, whose users get these results in its place."""
    for old, new in zip(op.results, results, strict=True):
        old.replace_all_uses_with(new)
    op.erase()


def tensorflow_name(op: ir.Operation) -> str:
    """The name of the TensorFlow op that this one was lowered from."""
    return str(op.location).partition('"')[2].partition('"')[0]


def inline_calls(module: ir.Module, block: ir.Block) -> None:
    """Replaces each call by the callee's ops. JAX's build of MLIR's own inliner leaves them all."""
    for call in [op for op in nested_ops(block) if op.name == "func.call"]:
        callee = ir.SymbolTable(module.operation)[call.attributes["callee"].value]
        (original,) = blocks_of(callee)
        inline_calls(module, original)
        copy = callee.operation.clone(ir.InsertionPoint(call))
        (body,) = blocks_of(copy)
        for argument, operand in zip(body.arguments, call.operands, strict=True):
            argument.replace_all_uses_with(operand)
        for op in ops_of(body)[:-1]:
            op.move_before(call)
        replace(call, returned_by(body))
        copy.erase()
