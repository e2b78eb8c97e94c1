"""The same heads in Keras, and in a plain training loop."""

from estimator_heads.training.checkpoints import Checkpoints
from estimator_heads.training.estimator_checkpoints import load_checkpoint
from estimator_heads.training.loop import evaluate, train_epoch
from estimator_heads.training.model import HeadModel
from estimator_heads.training.registry import serializable

__all__ = ["Checkpoints", "HeadModel", "evaluate", "load_checkpoint", "serializable", "train_epoch"]
