"""Pictures of an evaluation. Drawing needs Matplotlib: `pip install estimator-heads[plots]`."""

from estimator_heads.plots.figures import draw

__all__ = ["draw"]
