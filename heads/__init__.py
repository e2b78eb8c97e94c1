"""One file for each head. What they share is in `core`."""

from estimator_heads.heads.binary_class import BinaryClassHead
from estimator_heads.heads.core.base import Head
from estimator_heads.heads.core.single import SingleHead
from estimator_heads.heads.logistic import LogisticRegressionHead
from estimator_heads.heads.multi_class import MultiClassHead
from estimator_heads.heads.multi_head import MultiHead
from estimator_heads.heads.multi_label import MultiLabelHead
from estimator_heads.heads.multi_task_binary import MultiTaskBinaryHead
from estimator_heads.heads.ordinal import OrdinalHead
from estimator_heads.heads.poisson import PoissonRegressionHead
from estimator_heads.heads.quantile import QuantileRegressionHead
from estimator_heads.heads.ranking import RankingHead
from estimator_heads.heads.regression import RegressionHead
from estimator_heads.heads.retrieval import RetrievalHead
from estimator_heads.heads.sampled_softmax import SampledSoftmaxHead
from estimator_heads.heads.sequential import SequentialHeadWrapper
from estimator_heads.heads.tweedie import TweedieRegressionHead

__all__ = [
    "BinaryClassHead",
    "Head",
    "LogisticRegressionHead",
    "MultiClassHead",
    "MultiHead",
    "MultiLabelHead",
    "MultiTaskBinaryHead",
    "OrdinalHead",
    "PoissonRegressionHead",
    "QuantileRegressionHead",
    "RankingHead",
    "RegressionHead",
    "RetrievalHead",
    "SampledSoftmaxHead",
    "SequentialHeadWrapper",
    "SingleHead",
    "TweedieRegressionHead",
]
