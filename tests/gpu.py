"""What a graph would do on a GPU, read from TensorFlow's registry of kernels. Nothing is run."""

import functools

import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from estimator_heads import graphs
from estimator_heads.compat import graph_internals

_SHAPE_OPS = {"Shape", "ShapeN", "Size", "Rank", "VariableShape"}


@functools.cache
def gpu_kernels(op_type):
    registered = kernels.get_registered_kernels_for_op(op_type).kernel
    found = [kernel for kernel in registered if kernel.device_type in ("GPU", "DEFAULT")]
    return sorted(found, key=lambda kernel: kernel.device_type == "DEFAULT")


needs_gpu_kernels = pytest.mark.skipif(not gpu_kernels("MatMul"), reason="a CPU-only wheel")


def kernel_of(op):
    """The kernel that a GPU has for the op's types, or `None`."""

    def allows(rule):
        values = {
            getattr(x, "as_datatype_enum", x) for x in tf.nest.flatten(op.get_attr(rule.name))
        }
        return values <= {*rule.allowed_values.list.type, *rule.allowed_values.list.s}

    return next((k for k in gpu_kernels(op.type) if all(map(allows, k.constraint))), None)


def has_strings(op):
    return any(tensor.dtype == tf.string for tensor in (*op.inputs, *op.outputs))


def without_a_kernel(ops):
    """The numeric ops for a GPU that it cannot run, those in branches included."""
    missing = []
    for op in (op for op in ops if "CPU" not in op.device):
        if not has_strings(op) and kernel_of(op) is None:
            missing.append(f"{op.name} ({op.type})")
        for body in graph_internals.called_graphs(op):
            missing += without_a_kernel(body.get_operations())
    return missing


def _in_host_memory(op, tensors, arguments):
    """For each of an op's inputs or outputs, whether its kernel keeps that on the host."""
    kernel = None if "CPU" in op.device else kernel_of(op)
    names = [argument.name for argument in arguments for _ in range(_length(op, argument))]
    return [
        kernel is None or tensor.dtype in (tf.string, tf.resource) or name in kernel.host_memory_arg
        for tensor, name in zip(tensors, names, strict=True)
    ]


def _length(op, argument):
    if argument.type_list_attr:
        return len(op.get_attr(argument.type_list_attr))
    return op.get_attr(argument.number_attr) if argument.number_attr else 1


def sent_to_the_host(fetches):
    """The tensors that a GPU computes for the fetches and the host has to wait for."""
    running = graphs.ancestors([getattr(each, "op", each) for each in tf.nest.flatten(fetches)])
    # TensorFlow folds whatever comes from constants and known shapes alone.
    sources = [op for op in running if op.type in ("Placeholder", "VarHandleOp")]
    varying = graphs.descendants(sources, stop=_is_a_known_shape)
    sent = set()
    for op in running:
        wanted = _in_host_memory(op, op.inputs, op.op_def.input_arg)
        for tensor in (t for t, on_host in zip(op.inputs, wanted, strict=True) if on_host):
            source = tensor.op
            found = _in_host_memory(source, source.outputs, source.op_def.output_arg)
            if source in varying and not found[tensor.value_index]:
                sent.add(tensor)
    return sorted(sent, key=lambda tensor: tensor.name)


def _is_a_known_shape(op):
    return op.type in _SHAPE_OPS and all(t.shape.is_fully_defined() for t in op.inputs)
