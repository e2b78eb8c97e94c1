"""`Estimator`: trains, evaluates, predicts with and exports a `model_fn`."""

import copy
import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import tensorflow as tf

from estimator_heads import compat
from estimator_heads.checkpoints import finding
from estimator_heads.export import atomic
from estimator_heads.model_fn import call_model_fn
from estimator_heads.runner import arguments, loops, saved_models, sessions
from estimator_heads.runner.inputs import InputFn, check_input_fn
from estimator_heads.runner.models import Model, warm_source
from estimator_heads.runner.run_config import RunConfig, one_model_dir
from estimator_heads.runner.sessions import WarmStartSettings
from estimator_heads.specs.estimator_spec import EstimatorSpec, Hooks, read_hooks
from estimator_heads.specs.metric_ops import as_pairs
from estimator_heads.specs.modes import ModeKeys
from estimator_heads.validation import argument_names

_Self = TypeVar("_Self", bound="Estimator")


class Estimator:
    """Runs a `model_fn`. Every call builds a new graph and starts from the last checkpoint.

    Args:
        model_fn: Takes `features` and any of `labels`, `mode`, `params` and `config`, and returns
            an `EstimatorSpec`.
        model_dir: For checkpoints and summaries. Defaults to the config's, or a temporary one.
        config: A `RunConfig`.
        params: Copied for each call of `model_fn`, and of an `input_fn` that asks for it.
        warm_start_from: A checkpoint, a SavedModel or `WarmStartSettings`.

    Example:
        `Estimator(model_fn, "runs/first").train(input_fn, steps=1000).evaluate(held_out_fn)`
    """

    def __init__(
        self,
        model_fn: Callable[..., Any],
        model_dir: atomic.Path | None = None,
        config: RunConfig | None = None,
        params: Any = None,
        warm_start_from: atomic.Path | WarmStartSettings | None = None,
    ) -> None:
        offered = ["features", "labels", "mode", "params", "config"]
        arguments.check_function("model_fn", model_fn, offered)
        taken = argument_names(model_fn)
        for name in ["features", "params"] if params else ["features"]:
            if name not in taken:
                raise ValueError(f"model_fn must take {name}, got one that takes {taken}.")
        if not isinstance(warm_start_from, tuple | None):
            warm_start_from = WarmStartSettings(os.fsdecode(warm_start_from))
        self._model_fn = model_fn
        self._config = _completed(config or RunConfig(), model_dir)
        self._model_dir: str = self._config.model_dir
        self._params: Any = copy.deepcopy({} if params is None else params)
        self._warm_start_settings = warm_start_from

    @property
    def model_dir(self) -> str:
        return self._model_dir

    @property
    def config(self) -> RunConfig:
        return self._config

    @property
    def params(self) -> Any:
        with compat.eager_mode():  # Copying a Keras object reads its variables.
            return copy.deepcopy(self._params)

    @property
    def model_fn(self) -> Callable[..., EstimatorSpec]:
        """The model as a function of `(features, labels, mode, config)`, with `params` bound."""
        return self._call_model_fn

    def latest_checkpoint(self) -> str | None:
        return finding.last_whole(self.model_dir)

    def get_variable_names(self) -> list[str]:
        return [name for name, _ in tf.train.list_variables(self.__trained())]

    def get_variable_value(self, name: str) -> Any:
        return tf.train.load_variable(self.__trained(), name)

    def eval_dir(self, name: str | None = None) -> str:
        """Where `evaluate(name=name)` writes its summaries."""
        return os.path.join(self.model_dir, f"eval_{name}" if name else "eval")

    def train(
        self: _Self,
        input_fn: InputFn,
        hooks: Hooks = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Iterable[Any] | None = None,
    ) -> _Self:
        """Trains for `steps` more steps, or up to step `max_steps`, or until the input ends.

        `input_fn` may take `mode`, `params`, `config` and, under a strategy, `input_context`. It
        returns a dataset of `(features, labels)`, or those tensors.
        """
        if steps is not None and max_steps is not None:
            raise ValueError(f"train takes steps or max_steps, got {steps} and {max_steps}.")
        arguments.check_number("steps", steps, at_least=1)
        arguments.check_number("max_steps", max_steps, at_least=1)
        hooks, listeners = list(read_hooks(hooks)), list(saving_listeners or ())
        if not all(isinstance(x, tf.compat.v1.train.CheckpointSaverListener) for x in listeners):
            raise TypeError(f"saving_listeners must be CheckpointSaverListeners, got {listeners}.")
        model = self.__model(ModeKeys.TRAIN)
        if max_steps is not None and finding.step_of(model.checkpoint) >= max_steps:
            tf.get_logger().info("Not training: %s has reached max_steps.", model.checkpoint)
            return self
        if steps or max_steps:
            hooks.append(tf.compat.v1.train.StopAtStepHook(steps, max_steps))
        if self.config.train_distribute:
            sessions.start_server(self.config)
        loops.train(model, self.__source(input_fn, ModeKeys.TRAIN), hooks, listeners)
        return self

    def evaluate(
        self,
        input_fn: InputFn,
        steps: int | None = None,
        hooks: Hooks = None,
        checkpoint_path: atomic.Path | None = None,
        name: str | None = None,
    ) -> dict[str, Any]:
        """The metrics, `loss` and `global_step` over `steps` batches or the whole input."""
        arguments.check_number("steps", steps, at_least=1)
        model = self.__model(ModeKeys.EVAL, checkpoint_path)
        source_fn = self.__source(input_fn, model.mode)
        return loops.evaluate(model, source_fn, steps, read_hooks(hooks), self.eval_dir(name))

    def predict(
        self,
        input_fn: InputFn,
        predict_keys: Collection[Any] | None = None,
        hooks: Hooks = None,
        checkpoint_path: atomic.Path | None = None,
        yield_single_examples: bool = True,
    ) -> Iterator[Any]:
        """Yields the predictions of each example, or of each batch. Labels are dropped."""
        model = self.__model(ModeKeys.PREDICT, checkpoint_path)
        source_fn = self.__source(input_fn, model.mode)
        for batch in loops.predict(model, source_fn, predict_keys, read_hooks(hooks)):
            yield from loops.rows(batch) if yield_single_examples else [batch]

    def export_saved_model(
        self,
        export_dir_base: atomic.Path,
        serving_input_receiver_fn: Callable[[], Any],
        assets_extra: Mapping[str, Any] | None = None,
        as_text: bool = False,
        checkpoint_path: atomic.Path | None = None,
        experimental_mode: str = ModeKeys.PREDICT,
    ) -> bytes:
        """Writes a SavedModel to a new numbered directory, whole or not at all, and returns that.

        `assets_extra` maps names under `assets.extra` to the files to copy there.
        """
        other_mode = experimental_mode != ModeKeys.PREDICT and experimental_mode
        arguments.refuse("experimental_mode", other_mode, "Only predictions are exported.")
        return self.export_savedmodel(
            export_dir_base, serving_input_receiver_fn, assets_extra, as_text, checkpoint_path, True
        )

    def export_savedmodel(
        self,
        export_dir_base: atomic.Path,
        serving_input_receiver_fn: Callable[[], Any],
        assets_extra: Mapping[str, Any] | None = None,
        as_text: bool = False,
        checkpoint_path: atomic.Path | None = None,
        strip_default_attrs: bool = False,
    ) -> bytes:
        """`export_saved_model` under its old name."""
        arguments.check_function("serving_input_receiver_fn", serving_input_receiver_fn, [])
        checkpoint = checkpoint_path or self.latest_checkpoint()
        if checkpoint is None and self._warm_start_settings:
            source = warm_source(self._warm_start_settings)
            checkpoint = finding.last_whole(source) if tf.io.gfile.isdir(source) else source
        model = self.__model(ModeKeys.PREDICT, checkpoint or self.__trained())
        directory = atomic.next_version(export_dir_base)
        with atomic.publishing(directory, assets_extra) as staging:
            options = (as_text, strip_default_attrs)
            saved_models.write(model, staging, serving_input_receiver_fn, *options)
        tf.get_logger().info("Exported %s to %s.", model.checkpoint, directory)
        return os.fsencode(directory)

    # Mangled, because subclasses use such names for their own methods.

    def __trained(self) -> str:
        if (checkpoint := self.latest_checkpoint()) is None:
            raise ValueError(f"model_dir must hold a checkpoint, got none in {self.model_dir}.")
        return checkpoint

    def __model(self, mode: str, checkpoint_path: atomic.Path | None = None) -> Model:
        checkpoint = os.fsdecode(checkpoint_path) if checkpoint_path else self.latest_checkpoint()
        if checkpoint and tf.io.gfile.isdir(checkpoint):
            raise ValueError(
                "checkpoint_path must be one checkpoint, such as tf.train.latest_checkpoint gives, "
                f"got the directory {checkpoint}."
            )
        if mode != ModeKeys.TRAIN and not (checkpoint or self._warm_start_settings):
            sessions.warn_untrained(self.model_dir)
        spec_fn = functools.partial(self._call_model_fn, mode=mode, config=self.config)
        return Model(mode, spec_fn, self.config, checkpoint, self._warm_start_settings)

    def __source(self, input_fn: InputFn, mode: str) -> Callable[..., Any]:
        check_input_fn(input_fn)
        return functools.partial(self._call_input_fn, input_fn, mode)

    def _params_for(self, mode: str) -> Any:
        return self.params

    def _call_input_fn(self, input_fn: InputFn, mode: str, input_context: Any = None) -> Any:
        offered = {"mode": mode, "params": self._params_for(mode), "config": self.config}
        return arguments.call(input_fn, **offered, input_context=input_context)

    def _call_model_fn(self, features: Any, labels: Any, mode: str, config: Any) -> EstimatorSpec:
        spec = call_model_fn(self._model_fn, features, labels, mode, self._params_for(mode), config)
        return spec if spec.mode == mode else EstimatorSpec(mode, *spec[1:])


def _completed(config: Any, model_dir: atomic.Path | None) -> RunConfig:
    """The config with a directory and session settings."""
    if isinstance(config, compat.estimator_class("RunConfig", RunConfig)) and compat.HAS_ESTIMATOR:
        names = [field.name for field in dataclasses.fields(RunConfig)]
        settings: dict[str, Any] = {name: getattr(config, name, None) for name in names}
        config = RunConfig(**settings)
    if not isinstance(config, RunConfig):
        raise ValueError(f"config must be a RunConfig, got {config!r}.")
    if not (directory := one_model_dir(model_dir, config.model_dir)):
        directory = tempfile.mkdtemp()
        tf.get_logger().warning("No model_dir was given, so the model goes to %s.", directory)
    return config.replace(model_dir=directory, session_config=sessions.session_config(config))


def add_metrics(estimator: Estimator, metric_fn: Callable[..., Mapping[str, Any]]) -> Estimator:
    """An Estimator of the same model and directory that evaluates more metrics.

    `metric_fn` takes any of `features`, `labels`, `predictions` and `config`.

    Example:
        `add_metrics(estimator, lambda labels: {"mean": tf.compat.v1.metrics.mean(labels)})`
    """
    arguments.check_function(
        "metric_fn", metric_fn, ["features", "labels", "predictions", "config"]
    )

    def model_fn(features: Any, labels: Any, mode: str, params: Any, config: Any) -> EstimatorSpec:
        spec = estimator.model_fn(features, labels, mode, config)
        if mode != ModeKeys.EVAL:
            return spec
        offered = {"features": features, "labels": labels, "predictions": spec.predictions}
        added = as_pairs(arguments.call(metric_fn, **offered, config=config))
        return spec._replace(eval_metric_ops=spec.eval_metric_ops | added)

    extended = copy.copy(estimator)
    extended._model_fn = model_fn
    return extended
