"""Gives every convolution the one order of axes for which XLA has fast kernels on a CPU.

XLA does that itself, but not inside a loop. There, the convolutions that compute gradients would
fall back on plain code, and a whole step would take ten times as long.
"""

from collections.abc import Sequence

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from estimator_heads.jax_runtime import editing


def put_features_last(convolution: ir.Operation) -> None:
    """Has it work on `[batch, *space, features]`, with a kernel of `[*space, inputs, outputs]`."""
    axes = stablehlo.ConvDimensionNumbers(convolution.attributes["dimension_numbers"])
    orders = (
        [axes.input_batch_dimension, *axes.input_spatial_dimensions, axes.input_feature_dimension],
        [
            *axes.kernel_spatial_dimensions,
            axes.kernel_input_feature_dimension,
            axes.kernel_output_feature_dimension,
        ],
        [
            axes.output_batch_dimension,
            *axes.output_spatial_dimensions,
            axes.output_feature_dimension,
        ],
    )
    last = len(orders[0]) - 1
    space, kernel_space = list(range(1, last)), list(range(last - 1))
    usual = stablehlo.ConvDimensionNumbers.get(
        0, last, space, last - 1, last, kernel_space, 0, last, space
    )
    result = ir.RankedTensorType(convolution.result.type)
    shape = [result.shape[axis] for axis in orders[2]]
    attributes = {name: convolution.attributes[name] for name in convolution.attributes}
    with ir.InsertionPoint(convolution), convolution.location:
        reordered = ir.Operation.create(
            convolution.name,
            [ir.RankedTensorType.get(shape, result.element_type)],
            list(map(_transposed, convolution.operands, orders)),
            attributes | {"dimension_numbers": usual},
        )
        editing.replace(
            convolution, [_transposed(reordered.result, np.argsort(orders[2]).tolist())]
        )


def _transposed(value: ir.Value, order: Sequence[int]) -> ir.Value:
    return stablehlo.transpose(value, ir.DenseI64ArrayAttr.get(order))
