"""Runs combinations of one behaviour: `python -m tests.combinations.task <folder> <names>...`.

As a worker of a cluster it takes only the first run of each. Else it takes the others, and pickles
what came of them.
"""

import os
import pickle
import sys
import traceback
from pathlib import Path

import tensorflow as tf

from tests.combinations.factors import Combination

folder, combinations = Path(sys.argv[1]), [Combination(*each.split("-")) for each in sys.argv[2:]]
is_a_worker = "TF_CONFIG" in os.environ
if combinations[0].behaviour == "v1":
    tf.compat.v1.disable_v2_behavior()
if is_a_worker:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
else:
    import tests.conftest  # noqa: F401  It makes the logical devices.

from tests.combinations import routes  # noqa: E402  A strategy must be made before any op.

for combination in combinations:
    directory = folder / str(combination)
    if is_a_worker:
        routes.train(combination, 0, directory, strategy)
        continue
    with routes.our_warnings() as warned:
        try:
            for place in range(len(combination.routes)):
                outcome = routes.train(combination, place, directory)
        except Exception:
            outcome = traceback.format_exc()
    (folder / f"{combination}.pickle").write_bytes(pickle.dumps((outcome, warned)))
