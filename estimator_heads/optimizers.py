"""One way to drive v1, legacy Keras, Keras 2 and Keras 3 optimizers inside a graph."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from estimator_heads import compat, graphs
from estimator_heads.compat import keras_compat
from estimator_heads.distribute import replicas

Pairs = Sequence[tuple[Any, Any]]


class Driver:
    """Drives a `tf.compat.v1.train.Optimizer`."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def gradients(self, loss: tf.Tensor, variables: Sequence[Any], **options: Any) -> Pairs:
        """`(gradient or None, variable)` pairs. A backward op runs where its forward op ran."""
        unwrapped = [keras_compat.tf_variable(variable) for variable in variables]
        options["colocate_gradients_with_ops"] = True
        return list(self.optimizer.compute_gradients(loss, unwrapped, **options))

    def apply(self, pairs: Pairs, step: tf.Variable | None) -> tf.Operation:
        """An op that updates the variables, then adds one to `step` if there is one."""
        update, advanced = self._update(pairs, step)
        if step is None or advanced:
            return tf.group(update)
        with tf.control_dependencies([update]):
            return tf.group(tf.compat.v1.assign_add(step, 1))

    def _update(self, pairs: Pairs, step: tf.Variable | None) -> tuple[Any, bool]:
        """The update, and whether it advances the step by itself."""
        with graphs.new_ops() as built:
            update = self.optimizer.apply_gradients(pairs, global_step=step)
        if step is None or tf.distribute.has_strategy():
            return update, True
        # Hand-written optimizers often take the step and ignore it.
        written = {owner.name for op in built for owner in graphs.written_variables(op)}
        return update, step.name.split(":")[0] in written


class LegacyKerasDriver(Driver):
    """Drives a `tf.keras.optimizers.legacy` optimizer."""

    def gradients(self, loss: tf.Tensor, variables: Sequence[Any], **options: Any) -> Pairs:
        scales = hasattr(self.optimizer, "get_scaled_loss")
        gradients = tf.compat.v1.gradients(
            self.optimizer.get_scaled_loss(loss) if scales else loss,
            [keras_compat.tf_variable(variable) for variable in variables],
            grad_ys=options.get("grad_loss"),
            colocate_gradients_with_ops=True,
        )
        if scales:
            gradients = self.optimizer.get_unscaled_gradients(gradients)
        return list(zip(gradients, variables, strict=True))

    def _update(self, pairs: Pairs, step: tf.Variable | None) -> tuple[Any, bool]:
        given = keras_compat.hyperparameters(self.optimizer)
        if step is not None and keras_compat.iteration_counter(self.optimizer) is None:
            self.optimizer.iterations = step
        # The scope gives slots the names that they have in `tf.estimator`'s checkpoints.
        with tf.name_scope("training"):
            update = self.optimizer.apply_gradients(pairs)
        for name, value in keras_compat.hyperparameters(self.optimizer).items():
            if value is not given[name]:
                _follow_the_program(value)
        return update, keras_compat.iteration_counter(self.optimizer) is step


class KerasDriver(LegacyKerasDriver):
    """Drives a Keras 2 optimizer, whose assignments run only inside a `tf.function`."""

    def _update(self, pairs: Pairs, step: tf.Variable | None) -> tuple[Any, bool]:
        gradients, variables = zip(*pairs, strict=True)
        self._build(variables)
        _follow_the_program(keras_compat.hyperparameters(self.optimizer)["learning_rate"])
        if tf.distribute.has_strategy():
            # Summed here because Keras 3 would clip each replica's gradient first.
            gradients = replicas.sum_over_replicas(gradients)

        def in_one_function(strategy: tf.distribute.Strategy, gradients: Any) -> tf.Tensor:
            def update() -> tf.Tensor:
                strategy.extended.call_for_each_replica(self._assign, (gradients, variables))
                return tf.constant(True)

            with compat.comparing_with_numbers():
                return tf.function(update, autograph=False)()

        update = tf.distribute.get_replica_context().merge_call(in_one_function, (gradients,))
        return update, keras_compat.iteration_counter(self.optimizer) is step

    def _build(self, variables: Sequence[Any]) -> None:
        inner = getattr(self.optimizer, "inner_optimizer", self.optimizer)
        with tf.init_scope(), tf.name_scope(inner.name):
            inner.build(list(variables))

    def _assign(self, gradients: Any, variables: Sequence[Any]) -> None:
        pairs = list(zip(gradients, variables, strict=True))
        self.optimizer.apply_gradients(pairs, skip_gradients_aggregation=True)


class Keras3Driver(KerasDriver):
    """Drives a Keras 3 optimizer."""

    def gradients(self, loss: tf.Tensor, variables: Sequence[Any], **options: Any) -> Pairs:
        pairs = super().gradients(loss, variables, **options)
        if not hasattr(self.optimizer, "inner_optimizer") and not self.optimizer.loss_scale_factor:
            return pairs
        # A loss scale is a variable only once the optimizer is built.
        self._build([variable for gradient, variable in pairs if gradient is not None])
        return super().gradients(self.optimizer.scale_loss(loss), variables, **options)

    def _build(self, variables: Sequence[Any]) -> None:
        if not self.optimizer.built:
            unnumbered = keras_compat.unnumbered(self.optimizer)
            with tf.init_scope(), tf.name_scope("training"), unnumbered:
                self.optimizer.build(list(variables))

    def _assign(self, gradients: Any, variables: Sequence[Any]) -> None:
        with keras_compat.without_gradient_sum(self.optimizer):
            self.optimizer.apply_gradients(list(zip(gradients, variables, strict=True)))


def instance(optimizer: Any) -> Any:
    """The optimizer itself, given it or a function that makes it."""
    if _is_optimizer(optimizer) or not callable(optimizer):
        return optimizer
    with tf.init_scope():
        return optimizer()


def driver_for(owner: str, optimizer: Any) -> Driver:
    """A driver of the optimizer that works in the current graph."""
    if not _is_optimizer(optimizer):
        raise ValueError(
            f"{owner}: optimizer must be a v1 or Keras optimizer, or a function that returns one, "
            f"got {optimizer!r}."
        )
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        return Driver(optimizer)
    if keras_compat.is_keras(optimizer, "OptimizerV2"):
        return LegacyKerasDriver(_in_this_graph(optimizer))
    optimizer = _in_this_graph(optimizer)
    _check_rate_initializers(owner, optimizer)
    return (Keras3Driver if keras_compat.is_keras_3(optimizer) else KerasDriver)(optimizer)


def _check_rate_initializers(owner: str, optimizer: Any) -> None:
    """Initializers run in no order, so one that reads another variable fails now and then."""
    parts = tf.distribute.get_strategy().experimental_local_results
    rate = keras_compat.tf_variable(keras_compat.hyperparameters(optimizer)["learning_rate"])
    if isinstance(rate, tf.Variable):
        sources = graphs.ancestors([parts(rate)[0].initializer.inputs[1].op])
        if any(op.type in ("VarHandleOp", "VariableV2") for op in sources):
            raise ValueError(
                f"{owner}: a Keras optimizer's learning_rate must be a number or a schedule, got a "
                "tensor, of which it would keep the first value."
            )
    if (noted := keras_compat.last_scheduled_rate(optimizer)) is not None:
        with tf.init_scope():
            for part in parts(noted):  # Keras starts it from the step, and never reads it.
                compat.rewire(part.initializer, 1, tf.zeros([], part.dtype))


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, tf.compat.v1.train.Optimizer) or any(
        keras_compat.is_keras(value, name) for name in ("OptimizerV2", "Optimizer")
    )


def _in_this_graph(optimizer: Any) -> Any:
    """The optimizer, or a twin if it has variables of eager mode or of an earlier graph."""
    counter = keras_compat.iteration_counter(optimizer)
    settings = keras_compat.hyperparameters(optimizer)
    settings = {name: keras_compat.tf_variable(value) for name, value in settings.items()}
    with tf.init_scope():
        scale = getattr(optimizer, "dynamic_counter", None)  # Of a Keras 2 loss scale.
        if not any(map(_is_stale, [counter, scale, *settings.values()])):
            return optimizer
        fresh = {
            name: _initial_value(value) if _is_stale(value) else value
            for name, value in settings.items()
        }
        return keras_compat.copy_keras_optimizer(optimizer, fresh)


def _is_stale(value: Any) -> bool:
    if not isinstance(value, tf.Variable):
        return False
    handle = tf.distribute.get_strategy().experimental_local_results(value)[0].handle
    return not tf.is_symbolic_tensor(handle) or handle.graph is not tf.compat.v1.get_default_graph()


def _initial_value(variable: tf.Variable) -> float:
    variable = tf.distribute.get_strategy().experimental_local_results(variable)[0]
    if tf.is_symbolic_tensor(variable.handle):
        return float(tf.get_static_value(variable.initial_value))
    with compat.eager_mode():
        return float(variable.numpy())


def _follow_the_program(setting: Any) -> None:
    """Keeps a checkpoint from overruling a learning rate that was changed in the program."""
    setting = keras_compat.tf_variable(setting)
    if isinstance(setting, tf.Variable):
        with tf.init_scope():
            graphs.make_local(setting, saved=True)
