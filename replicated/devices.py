"""Which devices towers run on, and where each op goes."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from estimator_heads import compat, graphs

HOST = "/device:CPU:0"


def tower_devices(devices: Sequence[Any] | None) -> list[str]:
    """The given devices; by default every local GPU, or else the CPU."""
    if devices is None:
        devices = tf.config.list_logical_devices("GPU") or [HOST]
    if isinstance(devices, str) or len(devices) == 0:
        raise ValueError(f"replicate_model_fn: devices must be a list of names, got {devices!r}.")
    return [device_name("devices", device) for device in devices]


def aggregation_device(chosen: Any, devices: Sequence[str]) -> str:
    """The chosen device; by default the only GPU, or else the CPU."""
    if chosen is not None:
        return device_name("aggregation_device", chosen)
    gpus = {name for name in devices if tf.DeviceSpec.from_string(name).device_type == "GPU"}
    return gpus.pop() if len(gpus) == 1 else HOST


def device_name(argument: str, device: Any) -> str:
    try:
        spec = tf.DeviceSpec.from_string(getattr(device, "name", device))
    except (ValueError, AttributeError, TypeError):
        spec = tf.DeviceSpec()
    if spec.device_type is None:
        raise ValueError(
            f"replicate_model_fn: {argument} must name devices like '/gpu:0', got {device!r}."
        )
    return str(spec.to_string())


def place(op: tf.Operation, device: str) -> str:
    """`device`, unless the model chose another or the op belongs with a variable or the host."""
    handles = [tensor.op for tensor in op.inputs if tensor.op.type == "VarHandleOp"]
    if handles and op.type not in graphs.CALLS | {"While"}:
        # It runs there anyway, and the gradient ops that follow it must be told the truth.
        return str(handles[0].device)
    spec = tf.DeviceSpec.from_string(device)
    if spec.device_type == "GPU":
        has_strings = any(tensor.dtype == tf.string for tensor in (*op.inputs, *op.outputs))
        if has_strings or "Table" in op.type or not compat.has_kernel(op, "GPU"):
            spec = spec.replace(device_type="CPU", device_index=0)
    return str(spec.make_merged_spec(tf.DeviceSpec.from_string(op.device)).to_string())
