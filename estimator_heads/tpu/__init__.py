"""The names of `tf.compat.v1.estimator.tpu`. The checker, `check_tpu`, lives here too."""

from estimator_heads.specs.tpu_spec import TPUEstimatorSpec
from estimator_heads.tpu.config import InputPipelineConfig, RunConfig, TPUConfig
from estimator_heads.tpu.estimator import TPUEstimator

__all__ = ["InputPipelineConfig", "RunConfig", "TPUConfig", "TPUEstimator", "TPUEstimatorSpec"]
