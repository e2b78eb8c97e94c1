"""Every version check, and every private TensorFlow or Keras name that the library needs."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import kernels
from tensorflow.python.tpu import tpu_function

# Not `hasattr(tf, "estimator")`, which `install()` makes true everywhere.
HAS_ESTIMATOR = tuple(int(part) for part in tf.__version__.split(".")[:2]) < (2, 16)


def estimator_class(path: str, otherwise: type = object) -> Any:
    """The `tf.compat.v1.estimator` class to inherit from, so that its `isinstance` checks pass."""
    if not HAS_ESTIMATOR:
        return otherwise
    with _replaced(tf.get_logger(), "disabled", True):  # The lookup warns of deprecation.
        return operator.attrgetter(path)(tf.compat.v1.estimator)


def is_keras_3(instance: object) -> bool:
    """Whether an object comes from Keras 3. Keras 2 can be loaded beside it, as tf-keras."""
    return any(base.__name__ == "KerasSaveable" for base in type(instance).__mro__)


def is_keras(instance: object, base_name: str) -> bool:
    """`isinstance` against the class of this name in whichever Keras made the object."""
    return any(
        base.__name__ == base_name and "keras" in base.__module__ for base in type(instance).__mro__
    )


def tf_variable(variable: Any) -> tf.Variable:
    """The `tf.Variable` behind a Keras 3 variable; any other variable as it is."""
    return variable.value if is_keras(variable, "Variable") else variable


def in_xla() -> bool:
    """Whether the ops being built go to XLA, which has no strings and drops assertions."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def eager_mode() -> contextlib.AbstractContextManager[None]:
    """Runs ops at once even inside a v1 graph, where `tf.init_scope` does not."""
    return tf.__internal__.eager_context.eager_mode()  # type: ignore[no-any-return]


def tpu_shard_count() -> int | None:
    """The shard count inside TPUEstimator's computation, where `tf.distribute` reports 1."""
    return tpu_function.get_tpu_context().number_of_shards  # type: ignore[no-any-return]


def cross_shard_parts(optimizer: Any) -> tuple[Any, Any]:
    """A `CrossShardOptimizer`'s inner optimizer and group assignment; it has no getters."""
    return optimizer._opt, optimizer._group_assignment


@functools.cache
def _kernel_constraints(op_type: str, device_type: str) -> list[dict[str, set[int]]]:
    return [
        {rule.name: set(rule.allowed_values.list.type) for rule in kernel.constraint}
        for kernel in kernels.get_registered_kernels_for_op(op_type).kernel
        if kernel.device_type == device_type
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


def iteration_counter(optimizer: Any) -> tf.Variable | None:
    """A Keras optimizer's counter. A legacy one's public property would create it."""
    return tf_variable(getattr(optimizer, "inner_optimizer", optimizer)._iterations)


def hyperparameters(optimizer: Any) -> dict[str, Any]:
    """The settings that a Keras optimizer may hold in variables, unevaluated."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if hasattr(optimizer, "_hyper"):
        return dict(optimizer._hyper)
    return {"learning_rate": optimizer._learning_rate}


def copy_keras_optimizer(optimizer: Any, settings: dict[str, Any]) -> Any:
    """An unbuilt twin of an optimizer, with `settings` in place of its `hyperparameters`.

    The public round trip through `get_config` fails on variables of a graph and on schedules
    without a config, and forgets gradient transformers and what is excluded from weight decay.
    """
    if hasattr(optimizer, "inner_optimizer"):
        inner = copy_keras_optimizer(optimizer.inner_optimizer, settings)
        names = ("dynamic", "initial_scale", "dynamic_growth_steps")
        scaling = {name: getattr(optimizer, name) for name in names if hasattr(optimizer, name)}
        return type(optimizer)(inner, **scaling)
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer), _learning_rate=0.0, _hyper=dict.fromkeys(settings, 0.0))
    config = stand_in.get_config()
    twin = type(optimizer)(**config | {key: settings[key] for key in settings.keys() & config})
    for name, value in vars(optimizer).items():
        if name.startswith(("_exclude_from_weight_decay", "gradient_transformers")):
            setattr(twin, name, value)
    return twin


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if original is None else setattr(owner, name, original)


def without_gradient_sum(optimizer: Any) -> contextlib.AbstractContextManager[None]:
    """Stops a Keras 3 optimizer summing over replicas, which it does only after clipping."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return _replaced(inner, "_all_reduce_sum_gradients", list)


def shifted_keras_seeds(shift: int) -> contextlib.AbstractContextManager[None]:
    """Shifts the seeds that Keras 3 layers draw, which offers no hook for it."""
    generator = getattr(getattr(tf.keras, "random", None), "SeedGenerator", None)
    if generator is None:
        return contextlib.nullcontext()
    draw = generator.next

    def shifted(self: Any, ordered: bool = True) -> tf.Tensor:
        seed = draw(self, ordered)
        return seed + tf.constant([shift, 0], seed.dtype)

    return _replaced(generator, "next", shifted)
