"""`TPUEstimator` and its settings, for running such programs on a CPU or GPU."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import tensorflow as tf

from estimator_heads import validation
from estimator_heads.model_fn import ModelFn
from estimator_heads.runner import run_config
from estimator_heads.runner.estimator import Estimator
from estimator_heads.runner.warm_start import WarmStartSettings
from estimator_heads.specs.modes import ModeKeys
from estimator_heads.tpu.params import extended
from estimator_heads.type_aliases import Hook, Path

if TYPE_CHECKING:
    from typing_extensions import Unpack

_TPU_ADVICE = (
    "This TPUEstimator runs on CPUs and GPUs. To reach a TPU, use TensorFlow 2.15's own "
    "TPUEstimator, or eh.training under tf.distribute.TPUStrategy."
)


class InputPipelineConfig:
    """The values of `TPUConfig.per_host_input_for_training`."""

    PER_SHARD_V1, PER_HOST_V1, PER_HOST_V2, BROADCAST, SLICED = range(1, 6)


class _TPUSettings(NamedTuple):
    iterations_per_loop: int | str = 2
    num_shards: int | None = None
    num_cores_per_replica: int | None = None
    per_host_input_for_training: int = InputPipelineConfig.PER_HOST_V1
    tpu_job_name: str | None = None
    initial_infeed_sleep_secs: float | None = None
    input_partition_dims: Sequence[Any] | None = None
    eval_training_input_configuration: int = InputPipelineConfig.PER_HOST_V1
    experimental_host_call_every_n_steps: int = 1
    experimental_allow_per_host_v2_parallel_get_next: bool = False
    experimental_feed_hook: Hook | None = None


class TPUConfig(_TPUSettings):
    """How a TPU would be driven.

    The fields are kept for a program to read. None has any effect on a CPU or GPU, as with
    `use_tpu=False` on TensorFlow 2.15.

    Example:
        `RunConfig(TPUConfig(iterations_per_loop=100))`
    """

    @functools.wraps(_TPUSettings.__new__)  # type: ignore[misc]
    def __new__(cls, *args: Any, **kwargs: Any) -> "TPUConfig":
        config = super().__new__(cls, *args, **kwargs)
        if not isinstance(per_host := config.per_host_input_for_training, bool):
            return config
        modes = InputPipelineConfig
        return config._replace(
            per_host_input_for_training=modes.PER_HOST_V1 if per_host else modes.PER_SHARD_V1
        )


class RunConfig(run_config.RunConfig):
    """An `eh.RunConfig` with a `tpu_config`.

    The keyword-only arguments are those of `eh.RunConfig`.

    Args:
        tpu_config: Defaults to `TPUConfig()`.
        evaluation_master: The server that evaluates and predicts. Defaults to `master`.
        master: The server that trains, on its CPU or GPU. Defaults to that of `TF_CONFIG`.
        cluster: Must be `None`, since it would address a TPU.

    Example:
        `RunConfig(TPUConfig(num_shards=8), model_dir="runs/first", save_checkpoints_steps=1000)`
    """

    cluster = None

    def __init__(
        self,
        tpu_config: TPUConfig | None = None,
        evaluation_master: str | None = None,
        master: str | None = None,
        cluster: tf.distribute.cluster_resolver.ClusterResolver | None = None,
        *,
        model_dir: Path | None = None,
        tf_random_seed: int | None = None,
        save_summary_steps: int | None = 100,
        save_checkpoints_steps: int | None = run_config.UNSET,
        save_checkpoints_secs: float | None = run_config.UNSET,
        session_config: tf.compat.v1.ConfigProto | None = None,
        keep_checkpoint_max: int | None = 5,
        keep_checkpoint_every_n_hours: float | None = 10000,
        log_step_count_steps: int | None = 100,
        train_distribute: tf.distribute.Strategy | None = None,
        device_fn: Callable[[tf.Operation], str] | None = None,
        protocol: str | None = None,
        eval_distribute: tf.distribute.Strategy | None = None,
        experimental_distribute: object = None,
        experimental_max_worker_delay_secs: float | None = None,
        session_creation_timeout_secs: float = 7200,
        checkpoint_save_graph_def: bool = True,
    ) -> None:
        validation.unsupported("RunConfig", "cluster", cluster, _TPU_ADVICE)
        super().__init__(
            model_dir=model_dir,
            tf_random_seed=tf_random_seed,
            save_summary_steps=save_summary_steps,
            save_checkpoints_steps=save_checkpoints_steps,
            save_checkpoints_secs=save_checkpoints_secs,
            session_config=session_config,
            keep_checkpoint_max=keep_checkpoint_max,
            keep_checkpoint_every_n_hours=keep_checkpoint_every_n_hours,
            log_step_count_steps=log_step_count_steps,
            train_distribute=train_distribute,
            device_fn=device_fn,
            protocol=protocol,
            eval_distribute=eval_distribute,
            experimental_distribute=experimental_distribute,
            experimental_max_worker_delay_secs=experimental_max_worker_delay_secs,
            session_creation_timeout_secs=session_creation_timeout_secs,
            checkpoint_save_graph_def=checkpoint_save_graph_def,
        )
        self._change(session_config=session_config)  # This kind has no default in a cluster.
        self._master, self._evaluation_master = master, evaluation_master
        self.tpu_config = tpu_config or TPUConfig()

    @property
    def master(self) -> str:
        """The server that training sessions connect to."""
        return super().master if self._master is None else self._master

    @property
    def evaluation_master(self) -> str:
        """The server that evaluation and prediction connect to."""
        if self._evaluation_master is not None:
            return self._evaluation_master
        return super().evaluation_master or self.master

    def replace(
        self, *, tpu_config: TPUConfig = run_config.UNSET, **changes: "Unpack[run_config.Settings]"
    ) -> "RunConfig":
        """A copy with some settings changed, which may include `tpu_config`."""
        other = super().replace(**changes)
        if tpu_config is not run_config.UNSET:
            other.tpu_config = tpu_config
        return other


class TPUEstimator(Estimator):
    """An `Estimator` that puts each mode's batch size in `params["batch_size"]`.

    It runs a program that was written for a TPU on a CPU or GPU.

    Args:
        model_fn: As for an `Estimator`. It may also return a `TPUEstimatorSpec`.
        model_dir: As for an `Estimator`.
        config: An `eh.tpu.RunConfig`.
        params: A dict or `HParams` without `batch_size`. Functions get it with that added, except
            in an export, and the `model_fn` also with `use_tpu`.
        use_tpu: Must be `False`.
        train_batch_size: `params["batch_size"]` in training.
        eval_batch_size: `params["batch_size"]` in evaluation.
        predict_batch_size: `params["batch_size"]` in prediction.
        batch_axis: Ignored, since it matters only on a TPU.
        eval_on_tpu: Ignored too.
        export_to_tpu: Gets a warning, since an export has a graph for the CPU only.
        export_to_cpu: May be `False` only beside `export_to_tpu`, and changes nothing.
        warm_start_from: As for an `Estimator`.
        embedding_config_spec: Must be `None`.
        export_saved_model_api_version: Ignored, since it concerns the graph for a TPU.

    Example:
        `TPUEstimator(model_fn, config=RunConfig(), use_tpu=False, train_batch_size=64)`
    """

    def __init__(
        self,
        model_fn: ModelFn,
        model_dir: Path | None = None,
        config: run_config.RunConfig | None = None,
        params: Any = None,
        use_tpu: bool = True,
        train_batch_size: int | None = None,
        eval_batch_size: int | None = None,
        predict_batch_size: int | None = None,
        batch_axis: Sequence[Any] | None = None,
        eval_on_tpu: bool = True,
        export_to_tpu: bool = False,
        export_to_cpu: bool = True,
        warm_start_from: Path | WarmStartSettings | None = None,
        embedding_config_spec: None = None,
        export_saved_model_api_version: object = 1,
    ) -> None:
        owner = "TPUEstimator"
        validation.unsupported(owner, "use_tpu", use_tpu, f"Pass use_tpu=False. {_TPU_ADVICE}")
        if export_to_tpu:
            validation.warn(
                "TPUEstimator: export_to_tpu is ignored. Exports serve on a CPU or GPU."
            )
        elif not export_to_cpu:
            raise ValueError("TPUEstimator needs export_to_cpu or export_to_tpu, got neither.")
        validation.unsupported(owner, "embedding_config_spec", embedding_config_spec, _TPU_ADVICE)
        super().__init__(model_fn, model_dir, config or RunConfig(), params, warm_start_from)
        if "batch_size" in self._params:
            raise ValueError(f"params must leave batch_size to TPUEstimator, got {params}.")
        self._batch_sizes = {
            ModeKeys.TRAIN: train_batch_size,
            ModeKeys.EVAL: eval_batch_size,
            ModeKeys.PREDICT: predict_batch_size,
        }
        validation.optional_number(owner, "train_batch_size", train_batch_size, least=1)
        validation.optional_number(owner, "eval_batch_size", eval_batch_size, least=1)
        validation.optional_number(owner, "predict_batch_size", predict_batch_size, least=1)

    def _params_for(self, mode: str, caller: str) -> Any:
        size, device = {"batch_size": self._batch_sizes[mode]}, {"use_tpu": False}
        if caller == "input_fn":
            return extended(self.params, size, fallbacks=device)
        if caller == "export":  # A server's requests may be of any size.
            return extended(self.params, device, fallbacks=size)
        return extended(self.params, size | device, fallbacks={})
