"""A worker that trains for two epochs. Arguments: a directory, and `stall` or `finish`."""

import json
import sys
import time
from pathlib import Path

import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()  # Before any op has run.

import estimator_heads as eh  # noqa: E402
from tests.training.models import batched, compiled, data, keras, linear, two_heads  # noqa: E402

directory, plan, index = Path(sys.argv[1]), sys.argv[2], strategy.cluster_resolver.task_id


class StallingCheckpoints(eh.training.Checkpoints):
    def save(self):
        super().save()
        if plan == "stall" and (self.epoch, self.batch) == (1, 2):
            (directory / f"saved-{index}").touch()
            if index == 1:
                time.sleep(600)  # Until the test kills it.


with strategy.scope():
    body = linear(kernel_regularizer=keras.regularizers.L2(0.1))
    model = compiled(body, two_heads(), keras.optimizers.SGD(0.1, clipvalue=0.3))
dataset = batched(data(22), 7)
checkpoints = StallingCheckpoints(model, directory / "checkpoints", every=2)
report = {"resumed_at": int(model.optimizer.iterations.numpy())}
writer = tf.summary.create_file_writer(str(directory / f"summaries-{index}"))
while checkpoints.epoch < 2:
    eh.training.train_epoch(model, dataset, log_every=1, writer=writer, checkpoints=checkpoints)

report["results"] = eh.training.evaluate(model, dataset)
report["weights"] = [weights.tolist() for weights in model.get_weights()]
receiver = eh.export.build_raw_serving_input_receiver_fn({"x": tf.TensorSpec([None, 3])})
report["export"] = model.export_saved_model(directory / "served", receiver)
try:
    eh.training.Checkpoints(model, directory / ("checkpoints" if index == 0 else "elsewhere"))
except ValueError as error:
    report["unshared"] = str(error)
if hasattr(keras, "ops"):
    try:
        model.fit(dataset, verbose=0)
    except NotImplementedError as error:
        report["fit"] = str(error)
(directory / f"report-{index}").write_text(json.dumps(report))
