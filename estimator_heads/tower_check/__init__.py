"""`check_towers`, which measures whether a model gives one device's results on towers."""

from estimator_heads.tower_check.check import check_towers
from estimator_heads.tower_check.report import Difference, Report

__all__ = ["Difference", "Report", "check_towers"]
