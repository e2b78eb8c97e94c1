import json
import os

import numpy as np
import pytest
from sklearn import metrics as sk

from tests.clusters import Cluster
from tests.export.serving_rules import served
from tests.stacks import KERAS_3
from tests.training.models import Reference, assert_holds, data, written


@pytest.mark.slow
def test_two_workers_match_one_device_across_a_kill(tmp_path):
    """Batches of 7 split unevenly, and the last, of 1, leaves a worker without rows."""
    with Cluster(tmp_path, worker=2) as cluster:

        def start(plan):
            program = ("-m", "tests.training.worker", tmp_path, plan)
            return [cluster.start("worker", index, *program) for index in range(2)]

        workers = start("stall")
        for index, worker in enumerate(workers):
            worker.wait_until((tmp_path / f"saved-{index}").exists)
        for worker in reversed(workers):
            worker.kill()
        for worker in start("finish"):
            worker.finish()

    arrays, reference = data(22), Reference(l2=0.1, clip=0.3)
    x, labels, weights = arrays
    losses = [each["loss"] for _, each in reference.steps(arrays, 7) + reference.steps(arrays, 7)]
    logits = x @ reference.kernel + reference.bias
    auc = sk.roc_auc_score(labels["a"], logits[:, 0], sample_weight=weights)
    chief, other = (json.loads((tmp_path / f"report-{i}").read_text()) for i in range(2))
    for report in (chief, other):
        assert report["resumed_at"] == 6
        reference.assert_matches(report["weights"])
        assert_holds(report["results"], reference.epoch(arrays, 7, train=False))
        assert report["results"]["auc/a"] == pytest.approx(auc, abs=5e-4)
        assert "every worker must see the same" in report["unshared"]
        assert not KERAS_3 or "train_epoch" in report["fit"]

    assert written(tmp_path / "summaries-0")["loss"] == pytest.approx(
        dict(enumerate(losses, 1)), 1e-5
    )
    assert written(tmp_path / "summaries-1") == {}
    assert other["export"] is None
    assert os.listdir(tmp_path / "served") == [os.path.basename(chief["export"])]
    with served(chief["export"]) as model:
        predicted = model.call("predict", {"x": x})["b/predictions"]
    np.testing.assert_allclose(predicted, logits[:, 1:], atol=1e-5)
