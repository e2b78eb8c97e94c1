"""Turns MLIR's tensor types into JAX's, and back."""

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir

_DTYPES = """
    bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 bfloat16 float16 float32 float64
    complex64 complex128
"""


def array_of(kind: ir.Type) -> jax.ShapeDtypeStruct:
    tensor = ir.RankedTensorType(kind)
    dtypes = map(np.dtype, _DTYPES.split())
    dtype = next(each for each in dtypes if mlir.dtype_to_ir_type(each) == tensor.element_type)
    return jax.ShapeDtypeStruct(tuple(tensor.shape), dtype)


def type_of(array: jax.ShapeDtypeStruct) -> ir.Type:
    return ir.RankedTensorType.get(array.shape, mlir.dtype_to_ir_type(array.dtype))
