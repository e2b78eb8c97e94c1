"""Where the versions of Keras differ, and each private Keras name that the library needs."""

import contextlib
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from estimator_heads.compat import replaced

KERAS_3 = hasattr(tf.keras, "ops")
"""Whether `tf.keras` is Keras 3."""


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


def iteration_counter(optimizer: Any) -> tf.Variable | None:
    """A Keras optimizer's counter. A legacy one's public property would create it."""
    return tf_variable(getattr(optimizer, "inner_optimizer", optimizer)._iterations)


def hyperparameters(optimizer: Any) -> dict[str, Any]:
    """The settings that a Keras optimizer may hold in variables, unevaluated."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if hasattr(optimizer, "_hyper"):
        return dict(optimizer._hyper)
    return {"learning_rate": optimizer._learning_rate}


def last_scheduled_rate(optimizer: Any) -> tf.Variable | None:
    """Where a Keras 2 optimizer notes what its schedule last gave."""
    return getattr(getattr(optimizer, "inner_optimizer", optimizer), "_current_learning_rate", None)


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
    with unnumbered(stand_in):
        config = stand_in.get_config()
    twin = type(optimizer)(**config | {key: settings[key] for key in settings.keys() & config})
    for name, value in vars(optimizer).items():
        if name.startswith(("_exclude_from_weight_decay", "gradient_transformers")):
            setattr(twin, name, value)
    return twin


@contextlib.contextmanager
def unnumbered(optimizer: Any) -> Iterator[None]:
    """Keras 3 numbers optimizers as they are made, which must not reach a checkpoint's names."""
    with contextlib.ExitStack() as stack:
        for each in {optimizer, getattr(optimizer, "inner_optimizer", optimizer)}:
            if is_keras_3(each):
                stack.enter_context(replaced(each, "name", re.sub(r"_\d+$", "", each.name)))
        yield


def without_gradient_sum(optimizer: Any) -> contextlib.AbstractContextManager[None]:
    """Stops a Keras 3 optimizer summing over replicas, which it does only after clipping."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return replaced(inner, "_all_reduce_sum_gradients", list)


def shifted_keras_seeds(shift: Callable[[Any], int]) -> contextlib.AbstractContextManager[None]:
    """Adds `shift(generator)` to each seed that a Keras 3 layer draws; Keras has no hook for it."""
    generator = getattr(getattr(tf.keras, "random", None), "SeedGenerator", None)
    if generator is None:
        return contextlib.nullcontext()
    draw = generator.next

    def shifted(self: Any, ordered: bool = True) -> tf.Tensor:
        seed = draw(self, ordered)
        return seed + tf.constant([shift(self), 0], seed.dtype)

    return replaced(generator, "next", shifted)


def refresh_normalization(model: Any) -> None:
    """A `Normalization` layer computes with copies of its variables, which a restore misses."""
    for layer in model._flatten_layers():
        if is_keras(layer, "Normalization"):
            layer.finalize_state()


class KerasTrainerHooks:
    """Leads private steps of Keras's `fit` and `evaluate` to two methods of a subclass."""

    build_for: Any
    get_metrics_result: Any

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        # Keras 3's own averages the replicas' batches, which fails if they are uneven or strings.
        self.build_for(lambda: data_batch or next(next(iter(iterator))[-1]))

    def _get_metrics_result_or_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        # Keras's own ignores the results unless the last step returned every one of them.
        return {**logs, **self.get_metrics_result()}

    def _validate_and_get_metrics_result(self, logs: dict[str, Any]) -> dict[str, Any]:
        return self._get_metrics_result_or_logs(logs)  # The same step in Keras 2.


def is_validation(evaluate_arguments: dict[str, Any]) -> bool:
    """Whether it is `fit` that calls `evaluate` with these keyword arguments."""
    return "_use_cached_eval_dataset" in evaluate_arguments


def monitor_hints(higher_is_better: dict[str, bool]) -> list[Any]:
    """Metrics that tell Keras 3's callbacks which way to monitor; they ask no other kind."""
    if not KERAS_3:
        return []
    from keras.src.trainers.compile_utils import MetricsList

    hints = [tf.keras.metrics.Metric(name=key) for key in higher_is_better]
    for hint, higher in zip(hints, higher_is_better.values(), strict=True):
        hint._direction = "up" if higher else "down"
    return [MetricsList(hints)]


def without_jit(model: Any) -> contextlib.AbstractContextManager[None]:
    """Hides a model's `jit_compile`, whose setter makes Keras 2 forget its traced steps."""
    hidden = replaced(model, "_jit_compile", False)
    return hidden if model.jit_compile else contextlib.nullcontext()


def is_spared_decay(optimizer: Any, variable: Any) -> bool:
    """Whether `exclude_from_weight_decay` covers a variable; no config or getter says."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if hasattr(inner, "_is_excluded_from_weight_decay"):
        return bool(inner._is_excluded_from_weight_decay(variable))
    return hasattr(inner, "_use_weight_decay") and not inner._use_weight_decay(variable)


@contextlib.contextmanager
def fresh_keras_names() -> Iterator[None]:
    """Has Keras 3 name layers from the start, and variables after their layers alone.

    `clear_session` would also drop the dtype policy. And every call of a layer uses up a name
    scope, so that the second `Dense` would own `dense_1_1/kernel`, or not, depending on the mode.
    """
    if "keras.src.backend.common.global_state" not in sys.modules:
        yield
        return
    from keras.src import backend
    from keras.src.backend.common.global_state import GLOBAL_STATE_TRACKER

    enter = backend.name_scope.__enter__

    def enter_as_named(scope: Any) -> Any:
        if not tf.executing_eagerly():
            path = f"{tf.get_current_name_scope()}/{scope.name}/"
            scope._tf_name_scope = tf.name_scope(path.lstrip("/"))
        return enter(scope)

    with (
        replaced(backend.name_scope, "__enter__", enter_as_named),
        replaced(GLOBAL_STATE_TRACKER, "object_name_uids", None),
        replaced(GLOBAL_STATE_TRACKER, "global_seed_generator", None),  # Its variable has a graph.
    ):
        yield


@contextlib.contextmanager
def rerouted_keras_optimizers(apply: Callable[[Any, Any], tf.Operation]) -> Iterator[None]:
    """Sends a Keras optimizer's update to `apply(optimizer, pairs)` where it would not run."""

    def rerouted(method: Any) -> Any:
        def update(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if tf.executing_eagerly() or tf.compat.v1.get_default_graph()._add_control_dependencies:
                return method(optimizer, *args, **kwargs)
            given = inspect.signature(method).bind(optimizer, *args, **kwargs).arguments
            if "grads_and_vars" in given:
                return apply(optimizer, given["grads_and_vars"])
            variables = given.get("trainable_variables") or optimizer._trainable_variables
            return apply(optimizer, zip(given["grads"], variables, strict=True))

        return update

    loaded = [sys.modules[name].optimizers for name in ("keras", "tf_keras") if name in sys.modules]
    kinds = [getattr(m, name, None) for m in loaded for name in ("LossScaleOptimizer", "Optimizer")]
    with contextlib.ExitStack() as stack:
        for kind, name in itertools.product(kinds, ("apply", "apply_gradients")):
            if hasattr(kind, name):
                stack.enter_context(replaced(kind, name, rerouted(getattr(kind, name))))
        yield
