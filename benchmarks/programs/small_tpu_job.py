"""The 32-64-10 network in 2.15's own `TPUEstimator`: `small_tpu_job.py <loops>`."""

import json
import sys

import tensorflow as tf

from benchmarks import shards

job = shards.dense_job(*shards.SMALL)
results = job.train(int(sys.argv[1]), tf.compat.v1.estimator.tpu, use_tpu=False)
print(json.dumps(results | {"last kernel": results["last kernel"].tolist()}))
