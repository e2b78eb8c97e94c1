"""The session loops that train, evaluate and predict."""

import contextlib
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_heads import compat
from estimator_heads.runner import checkpoints, events, sessions, strategies
from estimator_heads.runner.models import Model
from estimator_heads.runner.run_config import RunConfig
from estimator_heads.specs.estimator_spec import EstimatorSpec

_train = tf.compat.v1.train
SourceFn = Callable[..., Any]


def train(
    model: Model, source_fn: SourceFn, hooks: Sequence[Any], listeners: Sequence[Any]
) -> None:
    """Trains until a hook or the end of the input stops it."""
    config = model.config
    with model.new_graph(), contextlib.ExitStack() as stack:
        spec, input_hooks = model.build(source_fn)
        scaffold = sessions.scaffold_for(spec.scaffold, config)
        # The loss is checked before any hook can save.
        hooks = [*input_hooks, _train.NanTensorHook(spec.loss), *hooks, *spec.training_hooks]
        if config.is_chief:
            hooks += spec.training_chief_hooks
        hooks += _reporting_hooks(config, spec, scaffold)
        own_saver = next((h for h in hooks if isinstance(h, _train.CheckpointSaverHook)), None)
        saves = config.save_checkpoints_steps or config.save_checkpoints_secs
        if listeners and not (own_saver or saves):
            raise ValueError(
                "saving_listeners and train_and_evaluate need checkpoints, got a RunConfig with "
                "neither save_checkpoints_steps nor save_checkpoints_secs."
            )
        listeners = [checkpoints.RefuseDiverged(), *(listeners if config.is_chief else ())]
        if own_saver:
            stack.enter_context(compat.with_listeners(own_saver, listeners))
        elif saves and (config.is_chief or config.train_distribute):
            hooks.append(checkpoints.SaveCheckpoints(config, scaffold, listeners))
        hooks.append(strategies.StopTogether())
        if config.is_chief:
            stack.callback(events.writer_for(config.model_dir).flush)
        loss = None
        with _train.MonitoredSession(sessions.TrainingSessions(config, scaffold), hooks) as session:
            while not session.should_stop():
                _, loss = session.run([spec.train_op, spec.loss])
    if loss is None:
        tf.get_logger().warning("Training ran no step. Is the input empty?")
    else:
        tf.get_logger().info("The last step's loss was %s.", loss)


def _reporting_hooks(config: RunConfig, spec: EstimatorSpec, scaffold: Any) -> list[Any]:
    summaries = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SUMMARIES)
    if not any(summary.op.name == "loss" for summary in summaries):
        tf.compat.v1.summary.scalar("loss", spec.loss)
    hooks, directory = [], config.model_dir
    if every := config.log_step_count_steps:
        logged = {"loss": spec.loss, "step": _train.get_global_step()}
        hooks.append(_train.LoggingTensorHook(logged, every))
        if config.is_chief:
            hooks.append(_train.StepCounterHook(every, output_dir=directory))
    if config.is_chief and (every := config.save_summary_steps):
        hooks.append(_train.SummarySaverHook(every, output_dir=directory, scaffold=scaffold))
    return hooks


def evaluate(
    model: Model, source_fn: SourceFn, steps: int | None, hooks: Sequence[Any], directory: str
) -> events.Results:
    """The metrics, the mean of the batches' losses, and the global step."""
    with model.new_graph():
        spec, input_hooks = model.build(source_fn)
        if taken := sorted(spec.eval_metric_ops.keys() & {"loss", "global_step"}):
            raise ValueError(f"eval_metric_ops must leave {taken} to the Estimator; rename them.")
        metrics = {**spec.eval_metric_ops, "loss": tf.compat.v1.metrics.mean(spec.loss)}
        values = {key: value for key, (value, _) in metrics.items()}
        update = tf.group([update for _, update in metrics.values()])
        final = _train.FinalOpsHook(values | {"global_step": _train.get_global_step()})
        hooks = [*input_hooks, *hooks, *spec.evaluation_hooks, final]
        batches = 0
        with sessions.reading_session(model.config, spec.scaffold, model.checkpoint, hooks) as run:
            while (steps is None or batches < steps) and not run.should_stop():
                run.run(update)
                batches += 1
        if not batches:
            raise ValueError("evaluate needs at least one batch from input_fn, got none.")
        results: events.Results = final.final_ops_values
        events.write_results(directory, results, model.checkpoint)
    shown = {key: value for key, value in results.items() if not isinstance(value, bytes)}
    tf.get_logger().info("Evaluated: %s", ", ".join(f"{k} = {v}" for k, v in shown.items()))
    return results


def predict(
    model: Model, source_fn: SourceFn, keys: Collection[Any] | None, hooks: Sequence[Any]
) -> Iterator[Any]:
    """Batches of predictions. Between two of them the caller is outside the graph."""
    with model.new_graph() as graph:
        spec, input_hooks = model.build(source_fn)
    hooks = [*input_hooks, *hooks, *spec.prediction_hooks]
    fetches = spec.predictions if keys is None else _chosen(spec.predictions, keys)

    def run() -> Generator[Any, None, None]:
        with sessions.reading_session(model.config, spec.scaffold, model.checkpoint, hooks) as run:
            while not run.should_stop():
                yield run.run(fetches)

    batches = run()
    try:
        while True:
            with graph.as_default():
                batch = next(batches, None)
            if batch is None:
                return
            yield batch
    finally:
        with graph.as_default():
            batches.close()


def _chosen(predictions: Any, keys: Collection[Any]) -> dict[Any, Any]:
    known = list(predictions) if isinstance(predictions, dict) else []
    # As in `tf.estimator`, a key that matches nothing is allowed beside one that does.
    wanted = [keys] if isinstance(keys, str) else keys
    if not (chosen := {key: predictions[key] for key in known if key in wanted}):
        raise ValueError(f"predict_keys must name some of the predictions {known}, got {keys!r}.")
    return chosen


def rows(batch: Any) -> Iterator[Any]:
    """The predictions of each example in a batch."""
    named = batch if isinstance(batch, dict) else {"predictions": batch}
    sizes = {
        key: len(v) if isinstance(v, np.ndarray) and v.ndim else None for key, v in named.items()
    }
    if len(set(sizes.values())) != 1 or None in sizes.values():
        raise ValueError(
            f"Predictions must be dense and share a batch size, got sizes {sizes}. Pass "
            "yield_single_examples=False to get whole batches."
        )
    for row in zip(*named.values(), strict=True):
        yield dict(zip(named, row, strict=True)) if isinstance(batch, dict) else row[0]
