"""The graph of one call of a `TPUEstimator` that runs in shards.

The input and the shard's step are each recorded once. Prediction and evaluation replay them in the
plain graph, and training inside a loop:

    input_fn -> a batch for each shard -> `Cores.run` -> joined on the host -> the host's functions
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import tensorflow as tf

from estimator_heads import graphs, keras_graph
from estimator_heads.compat import graph_internals
from estimator_heads.hooks import RunWithEachStep
from estimator_heads.runner.inputs import Source
from estimator_heads.runner.models import Model
from estimator_heads.specs.estimator_spec import EstimatorSpec
from estimator_heads.specs.modes import ModeKeys
from estimator_heads.tpu import loop
from estimator_heads.tpu.agreement import check_shards_agree
from estimator_heads.tpu.config import RunConfig, TPUConfig
from estimator_heads.tpu.feeding import Batch, Feeding
from estimator_heads.tpu.recording import Recording
from estimator_heads.tpu.shard import Shard, record_a_shard
from estimator_heads.type_aliases import Hook

_ByShard = Sequence[Sequence[tf.Tensor]]


class Cores(Protocol):
    """Where the shards run: `LocalDevices` or a `Tpu`."""

    @property
    def count(self) -> int:
        """The number of shards."""

    @property
    def host(self) -> str:
        """The device that reads the input and calls the host's functions."""

    @property
    def variable_device(self) -> str:
        """The device that holds the variables."""

    def session_settings(self, config: RunConfig) -> RunConfig:
        """The config for a session that reaches the cores."""

    def hooks(self) -> list[Hook]:
        """The hooks that start and stop the cores."""

    def run(self, shard: Shard, batches: _ByShard) -> tuple[list[list[tf.Tensor]], tf.Operation]:
        """Builds a step. Returns what each shard sends, and an op that makes the writes."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardedModel(Model):
    """A model whose `spec_fn` builds one shard, and may return a `TPUEstimatorSpec`."""

    cores: Cores
    feeding: Feeding
    tpu_config: TPUConfig

    @contextlib.contextmanager
    def _graph_settings(self) -> Iterator[None]:
        def place(op: tf.Operation) -> str:
            is_variable = op.type in graphs.VARIABLES and op.graph is graph
            return self.cores.variable_device if is_variable else str(op.device)

        graph = tf.compat.v1.get_default_graph()
        tf.compat.v1.get_variable_scope().set_use_resource(True)  # No other kind enters a loop.
        with graph.device(place):
            yield

    def _spec(self, source_fn: Callable[..., Source]) -> tuple[EstimatorSpec, list[Hook]]:
        shard, batches, hooks = self.record(source_fn)
        hooks = [*self.cores.hooks(), *hooks]
        if self.mode == ModeKeys.TRAIN:
            length = loop.LoopLength(
                self.tpu_config.iterations_per_loop, self.steps, self.max_steps
            )
            # The hook with no fetches opens and flushes the summary writers of a `host_call`.
            hooks += [length, RunWithEachStep([])]
            return self._training(shard, batches, length.times), hooks
        sent, writes = self.cores.run(shard, [batch.model_inputs for batch in batches])
        with tf.device(self.cores.host), tf.control_dependencies([writes]):
            sent = tf.nest.map_structure(tf.identity, sent)
        with tf.device(self.cores.host):
            is_predicting = self.mode == ModeKeys.PREDICT
            spec = _prediction(shard, sent, batches) if is_predicting else _evaluation(shard, sent)
            if "host_call" in shard.host_calls:
                hooks.append(RunWithEachStep(shard.call_host("host_call", _joiner(shard, sent))))
        return spec, hooks

    def record(self, source_fn: Callable[..., Source]) -> tuple[Shard, list[Batch], list[Hook]]:
        """The shard's step, each shard's next batch, and the hooks that start the input."""

        def source(call: int, calls: int) -> Source:
            return source_fn(tf.distribute.InputContext(calls, call, self.cores.count))

        with tf.device(self.cores.host):
            batches, hooks = self.feeding.read(source)
        return record_a_shard(self.spec_fn, self.mode, batches[0], self.cores.count), batches, hooks

    def _training(self, shard: Shard, batches: Sequence[Batch], times: tf.Tensor) -> EstimatorSpec:
        if self.cores.count > 1:
            check_shards_agree(shard.recording)
        inputs = [batch.model_inputs for batch in batches]
        reading = Recording([], tf.nest.flatten(inputs))
        host_call = self._recorded_host_call(shard)

        def step(steps_so_far: tf.Tensor) -> tf.Tensor:
            with tf.device(self.cores.host), tf.control_dependencies([steps_so_far]):
                shared = [tf.identity(each) for each in reading.shared]
            with tf.device(self.cores.host):
                read = reading.replay([], shared=shared)
            sent, writes = self.cores.run(shard, tf.nest.map_structure(read.__getitem__, inputs))
            with tf.device(self.cores.host):
                loss, hosted = _mean_loss(shard, sent), host_call(sent, steps_so_far)
                with tf.control_dependencies([writes, *hosted]):
                    return tf.identity(loss)

        loss = loop.repeated(step, times)
        return shard.spec._replace(predictions=None, loss=loss, train_op=loss.op)

    def _recorded_host_call(
        self, shard: Shard
    ) -> Callable[[_ByShard, tf.Tensor], list[tf.Operation]]:
        """A function that builds the `host_call` of one step of the loop, if there is one."""
        if "host_call" not in shard.host_calls:
            return lambda sent, steps_so_far: []
        originals, stand_ins = list[tf.Tensor](), list[tf.Tensor]()

        def stand_in(tensor: tf.Tensor) -> tf.Tensor:
            shape = shard.joined(tensor, [shard.sent] * self.cores.count).shape
            originals.append(tensor)
            stand_ins.append(tf.compat.v1.placeholder(tensor.dtype, shape))
            return stand_ins[-1]

        with tf.device(self.cores.host):
            result = tf.group(graphs.ops_of(shard.call_host("host_call", stand_in)))
        recording = Recording(stand_ins, [result])
        every = self.tpu_config.experimental_host_call_every_n_steps

        def build(sent: _ByShard, steps_so_far: tf.Tensor) -> list[tf.Operation]:
            def call() -> tf.Tensor:
                joined = [shard.joined(tensor, sent) for tensor in originals]
                return graphs.after(tf.constant(True), [recording.replay(joined)[result]])

            if every == 1:
                return [call().op]
            is_due = tf.equal(steps_so_far % every, 0)
            return [graph_internals.branch_with_bodies(is_due, call, lambda: tf.constant(False)).op]

        return build


def _joiner(shard: Shard, sent: _ByShard) -> Callable[[tf.Tensor], tf.Tensor]:
    return lambda tensor: shard.joined(tensor, sent)


def _mean_loss(shard: Shard, sent: _ByShard) -> tf.Tensor:
    return tf.reduce_mean(tf.cast(shard.joined(shard.spec.loss, sent), tf.float32))


def _evaluation(shard: Shard, sent: _ByShard) -> EstimatorSpec:
    has_metrics = "eval_metrics" in shard.host_calls
    metrics = shard.call_host("eval_metrics", _joiner(shard, sent)) if has_metrics else None
    spec = shard.spec._replace(
        predictions=None, loss=_mean_loss(shard, sent), eval_metric_ops=metrics
    )
    return keras_graph.completed(spec)  # The host's metrics may be Keras's.


def _prediction(shard: Shard, sent: _ByShard, batches: Sequence[Batch]) -> EstimatorSpec:
    is_real = tf.concat([batch.is_real for batch in batches], 0)
    rows = is_real.shape[0] // len(batches)

    def without_padding(tensor: tf.Tensor) -> tf.Tensor:
        if tensor.shape[0] != rows:
            raise ValueError(
                "TPUEstimator: to drop the padding, each prediction needs a row for each of the "
                f"shard's {rows} examples, got the shape {tensor.shape}."
            )
        return tf.boolean_mask(shard.joined(tensor, sent), is_real)

    given = shard.spec.predictions
    if isinstance(given, dict):
        return shard.spec._replace(predictions={k: without_padding(v) for k, v in given.items()})
    return shard.spec._replace(predictions=without_padding(given))
