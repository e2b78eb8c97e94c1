"""Estimator heads and multi-tower replication for TensorFlow 2.15 and later."""

from estimator_heads import export, metrics, training
from estimator_heads.heads.base import Head
from estimator_heads.heads.binary_class import BinaryClassHead
from estimator_heads.heads.logistic import LogisticRegressionHead
from estimator_heads.heads.multi_class import MultiClassHead
from estimator_heads.heads.multi_head import MultiHead
from estimator_heads.heads.multi_label import MultiLabelHead
from estimator_heads.heads.multi_task_binary import MultiTaskBinaryHead
from estimator_heads.heads.ordinal import OrdinalHead
from estimator_heads.heads.penalties import l1_l2_penalty
from estimator_heads.heads.poisson import PoissonRegressionHead
from estimator_heads.heads.quantile import QuantileRegressionHead
from estimator_heads.heads.regression import RegressionHead
from estimator_heads.heads.sequential import SequentialHeadWrapper
from estimator_heads.heads.single import SingleHead
from estimator_heads.heads.tweedie import TweedieRegressionHead
from estimator_heads.replicated.replicate import replicate_model_fn
from estimator_heads.replicated.tower_optimizer import TowerOptimizer
from estimator_heads.runner import early_stopping, tpu
from estimator_heads.runner.estimator import Estimator, add_metrics
from estimator_heads.runner.exporters import BestExporter, Exporter, FinalExporter, LatestExporter
from estimator_heads.runner.install import install
from estimator_heads.runner.jobs import EvalSpec, TrainSpec, train_and_evaluate
from estimator_heads.runner.run_config import RunConfig
from estimator_heads.runner.sessions import WarmStartSettings
from estimator_heads.runner.tpu import TPUEstimator
from estimator_heads.specs.estimator_spec import EstimatorSpec
from estimator_heads.specs.modes import ModeKeys, Reduction
from estimator_heads.specs.tpu_spec import TPUEstimatorSpec
from estimator_heads.tpu_check.check import check_tpu

__all__ = [
    "BestExporter",
    "BinaryClassHead",
    "Estimator",
    "EstimatorSpec",
    "EvalSpec",
    "Exporter",
    "FinalExporter",
    "Head",
    "LatestExporter",
    "LogisticRegressionHead",
    "ModeKeys",
    "MultiClassHead",
    "MultiHead",
    "MultiLabelHead",
    "MultiTaskBinaryHead",
    "OrdinalHead",
    "PoissonRegressionHead",
    "QuantileRegressionHead",
    "Reduction",
    "RegressionHead",
    "RunConfig",
    "SequentialHeadWrapper",
    "SingleHead",
    "TPUEstimator",
    "TPUEstimatorSpec",
    "TowerOptimizer",
    "TrainSpec",
    "TweedieRegressionHead",
    "WarmStartSettings",
    "add_metrics",
    "check_tpu",
    "early_stopping",
    "export",
    "install",
    "l1_l2_penalty",
    "metrics",
    "replicate_model_fn",
    "tpu",
    "train_and_evaluate",
    "training",
]
