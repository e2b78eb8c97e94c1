import runpy

import pytest

from tests.stacks import ROOT


@pytest.mark.slow
def test_the_multi_task_example_keeps_up_with_linear_models(tmp_path, capsys):
    results, baselines = runpy.run_path(str(ROOT / "examples/multi_task.py"))["main"](tmp_path)
    assert results["auc/diagnosis"] > baselines["auc/diagnosis"] - 0.02
    assert results["rmse/worst"] < baselines["rmse/worst"] * 1.15
    assert "diagnosis/classification" in capsys.readouterr().out
