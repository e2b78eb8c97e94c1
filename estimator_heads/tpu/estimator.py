"""`TPUEstimator` and its settings, for running such programs on a CPU or GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

from estimator_heads.runner import run_config
from estimator_heads.runner.arguments import check_number, refuse
from estimator_heads.runner.estimator import Estimator
from estimator_heads.specs.modes import ModeKeys

_ROUTES = (
    "This TPUEstimator runs on CPUs and GPUs. To reach a TPU, use TensorFlow 2.15's own "
    "TPUEstimator, or eh.training under tf.distribute.TPUStrategy."
)


class InputPipelineConfig:
    """The values of `TPUConfig.per_host_input_for_training`."""

    PER_SHARD_V1, PER_HOST_V1, PER_HOST_V2, BROADCAST, SLICED = range(1, 6)


class TPUConfig(NamedTuple):
    """How a TPU would be driven. As with `use_tpu=False` on 2.15, none of it applies elsewhere."""

    iterations_per_loop: int | str = 2
    num_shards: int | None = None
    num_cores_per_replica: int | None = None
    per_host_input_for_training: int = InputPipelineConfig.PER_HOST_V1
    tpu_job_name: str | None = None
    initial_infeed_sleep_secs: float | None = None
    input_partition_dims: Any = None
    eval_training_input_configuration: int = InputPipelineConfig.PER_HOST_V1
    experimental_host_call_every_n_steps: int = 1
    experimental_allow_per_host_v2_parallel_get_next: bool = False
    experimental_feed_hook: Any = None


class RunConfig(run_config.RunConfig):
    """`eh.RunConfig` with a `tpu_config`. The arguments that address a TPU must be empty."""

    cluster = None

    def __init__(
        self,
        tpu_config: TPUConfig | None = None,
        evaluation_master: str | None = None,
        master: str | None = None,
        cluster: Any = None,
        **kwargs: Any,
    ) -> None:
        refuse("evaluation_master", evaluation_master, _ROUTES)
        refuse("master", master, _ROUTES)
        refuse("cluster", cluster, _ROUTES)
        super().__init__(**kwargs)
        self.tpu_config = tpu_config or TPUConfig()

    def replace(self, **changes: Any) -> "RunConfig":
        tpu_config = changes.pop("tpu_config", self.tpu_config)
        other = super().replace(**changes)
        other.tpu_config = tpu_config
        return other


class TPUEstimator(Estimator):
    """An `Estimator` that puts each mode's batch size in `params["batch_size"]`.

    It needs `use_tpu=False`. `batch_axis` and `eval_on_tpu` matter only on a TPU.

    Example:
        `TPUEstimator(model_fn, config=RunConfig(), use_tpu=False, train_batch_size=64)`
    """

    def __init__(
        self,
        model_fn: Callable[..., Any],
        model_dir: Any = None,
        config: Any = None,
        params: Any = None,
        use_tpu: bool = True,
        train_batch_size: int | None = None,
        eval_batch_size: int | None = None,
        predict_batch_size: int | None = None,
        batch_axis: Any = None,
        eval_on_tpu: bool = True,
        export_to_tpu: bool = False,
        export_to_cpu: bool = True,
        warm_start_from: Any = None,
        embedding_config_spec: Any = None,
    ) -> None:
        refuse("use_tpu", use_tpu, f"Pass use_tpu=False. {_ROUTES}")
        refuse("export_to_tpu", export_to_tpu, _ROUTES)
        refuse("export_to_cpu=False", not export_to_cpu, _ROUTES)
        refuse("embedding_config_spec", embedding_config_spec, _ROUTES)
        super().__init__(model_fn, model_dir, config or RunConfig(), params, warm_start_from)
        if "batch_size" in self._params:
            raise ValueError(f"params must leave batch_size to TPUEstimator, got {params}.")
        self._batch_sizes = {
            ModeKeys.TRAIN: train_batch_size,
            ModeKeys.EVAL: eval_batch_size,
            ModeKeys.PREDICT: predict_batch_size,
        }
        for mode, size in self._batch_sizes.items():
            check_number(f"The batch size of mode {mode!r}", size, at_least=1)

    def _params_for(self, mode: str) -> Any:
        params = self.params
        params["use_tpu"] = False
        if self._batch_sizes[mode] is not None:
            params["batch_size"] = self._batch_sizes[mode]
        return params
