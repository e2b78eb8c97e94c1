"""TensorFlow's version, and each private TensorFlow name that the library needs."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.client import session
from tensorflow.python.framework import kernels
from tensorflow.python.tpu import tpu_function, tpu_system_metadata
from tensorflow.python.training import training_util

# Not `hasattr(tf, "estimator")`, which `install()` makes true everywhere.
HAS_ESTIMATOR = tuple(int(part) for part in tf.__version__.split(".")[:2]) < (2, 16)

# A user's `tf.function` would otherwise rewrite all of our code that it calls, which takes seconds
# and mangles some syntax. None of it branches on a tensor. The public switch is per function.
autograph_config.CONVERSION_RULES += (autograph_config.DoNotConvert("estimator_heads"),)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Gives an attribute another value for the length of a block."""
    original = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if original is None else setattr(owner, name, original)


def estimator_class(path: str, otherwise: type = object) -> Any:
    """The `tf.compat.v1.estimator` class to inherit from, so that its `isinstance` checks pass."""
    if not HAS_ESTIMATOR:
        return otherwise
    with replaced(tf.get_logger(), "disabled", True):  # The lookup warns of deprecation.
        return operator.attrgetter(path)(tf.compat.v1.estimator)


def in_xla() -> bool:
    """Whether the ops being built go to XLA, which has no strings and drops assertions."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def eager_mode() -> contextlib.AbstractContextManager[None]:
    """Runs ops at once even inside a v1 graph, where `tf.init_scope` does not."""
    return tf.__internal__.eager_context.eager_mode()  # type: ignore[no-any-return]


def tpu_shard_count() -> int | None:
    """The shard count inside TPUEstimator's computation, where `tf.distribute` reports 1."""
    return tpu_function.get_tpu_context().number_of_shards  # type: ignore[no-any-return]


@contextlib.contextmanager
def imaginary_tpu(cores: int) -> Iterator[None]:
    """Answers TPUEstimator's question about the hardware, and forbids opening a session."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise RuntimeError("check_tpu opens no session, and the model_fn must not either.")

    system = tf.tpu.experimental.TPUSystemMetadata(cores, 1, cores, None, [])
    with (
        replaced(tpu_system_metadata, "_query_tpu_system_metadata", lambda *_, **__: system),
        replaced(session.BaseSession, "__init__", refuse),
    ):
        yield


def called_graphs(op: tf.Operation) -> Iterator[Any]:
    """The bodies of the functions that an op calls; only their names are public."""
    for value in op.node_def.attr.values():
        for name in filter(None, (function.name for function in (value.func, *value.list.func))):
            graph = op.graph
            while graph._get_function(name) is None:
                graph = graph.outer_graph
            yield graph._get_function(name).graph


def cross_shard_parts(optimizer: Any) -> tuple[Any, Any]:
    """A `CrossShardOptimizer`'s inner optimizer and group assignment; it has no getters."""
    return optimizer._opt, optimizer._group_assignment


_ANY_GPU = ("DEFAULT", "GPU")  # A default kernel serves every real device.


@functools.cache
def _kernel_constraints(op_type: str, device_type: str) -> list[dict[str, set[int]]]:
    return [
        {rule.name: set(rule.allowed_values.list.type) for rule in kernel.constraint}
        for kernel in kernels.get_registered_kernels_for_op(op_type).kernel
        if kernel.device_type == device_type or (kernel.device_type, device_type) == _ANY_GPU
    ]


def has_kernel(op: tf.Operation, device_type: str) -> bool:
    """Whether this build registers a kernel for the op's types; no public call says."""
    attributes = op.node_def.attr

    def types(name: str) -> set[int]:
        return {attributes[name].type, *attributes[name].list.type} - {0}

    return any(
        all(types(name) <= allowed for name, allowed in constraints.items())
        for constraints in _kernel_constraints(op.type, device_type)
    )


@contextlib.contextmanager
def tracing_for_export(root: Any) -> Iterator[list[Any]]:
    """Traces as `tf.saved_model.save` does, where a distributed variable is a plain one.

    Yields a list that ends up holding the lookup tables of `root`, and those made meanwhile.
    """
    from tensorflow.python.saved_model import save_context
    from tensorflow.python.trackable import resource

    tracker, tables = resource.ResourceTracker(), list[Any]()
    options = tf.saved_model.SaveOptions()
    with save_context.save_context(options), resource.resource_tracker_scope(tracker):
        yield tables
    found = [*tracker.resources, *tf.train.TrackableView(root).descendants()]
    tables += [table for table in found if isinstance(table, resource.TrackableResource)]


def scaling_mean_losses(strategy: Any) -> contextlib.AbstractContextManager[None]:
    """Has v1 optimizers divide a loss that is not a `tf.compat.v1.losses` sum by the replicas."""
    return strategy._scale_loss_for_estimator_enabled()  # type: ignore[no-any-return]


def optimizer_scaled_the_loss() -> bool:
    """Whether the graph's last v1 optimizer did so."""
    return bool(tf.compat.v1.get_default_graph()._is_loss_scaled_by_optimizer)


def has_server(strategy: Any) -> bool:
    """Whether a multi-worker strategy has started a server on this task's port."""
    return strategy is not None and getattr(strategy.extended, "_std_server_started", False)


def with_listeners(hook: Any, listeners: list[Any]) -> contextlib.AbstractContextManager[None]:
    """Lends listeners to a `CheckpointSaverHook`, which takes them only when it is made."""
    return replaced(hook, "_listeners", [*listeners, *hook._listeners])


def give_hooks_a_plain_step(step: tf.Variable) -> None:
    """Replaces the read of the global step that hooks share.

    Theirs includes the initializer, which across workers is a broadcast: a chief that alone runs
    such a hook would wait forever.
    """
    tf.compat.v1.add_to_collection(training_util.GLOBAL_STEP_READ_KEY, step.read_value())


def comparing_with_numbers() -> contextlib.AbstractContextManager[None]:
    """Makes `tensor == 0` compare values, as Keras's optimizers assume, in a v1 graph too."""
    original = tf.Tensor.__eq__

    def equals(tensor: tf.Tensor, other: Any) -> Any:
        return tf.equal(tensor, other) if type(other) is int else original(tensor, other)

    return replaced(tf.Tensor, "__eq__", equals)


def rewire(op: tf.Operation, index: int, source: tf.Tensor) -> None:
    """Changes an input of an op that no session has run yet."""
    op._update_input(index, source)
