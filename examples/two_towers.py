"""Trains a two-tower recommender, reports its recall among all items, and exports each tower.

The data are simulated: each user picks items near a hidden taste.

    python examples/two_towers.py exports
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import estimator_heads as eh

USERS, ITEMS, WIDTH = 500, 1000, 16


def choices(rows: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    tastes, styles = rng.normal(size=(USERS, 4)), rng.normal(size=(ITEMS, 4))
    user = rng.integers(USERS, size=rows)
    item = np.argmax(2 * tastes[user] @ styles.T + rng.gumbel(size=(rows, ITEMS)), 1)
    return {"user": user, "item": item, "frequency": np.bincount(item)[item] / rows}


def input_fn(table: dict[str, np.ndarray], rows: slice, epochs: int = 1):
    part = {name: column[rows] for name, column in table.items()}
    return lambda: (
        tf.data.Dataset.from_tensor_slices((part, part["item"])).repeat(epochs).batch(256)
    )


def model_fn(features, labels, mode):
    users = tf.keras.layers.Embedding(USERS, WIDTH, name="users")
    items = tf.keras.layers.Embedding(ITEMS, WIDTH, name="items")
    towers = {"query": (users, "user"), "candidate": (items, "item")}
    # An export is given the features of one tower, and so builds only that.
    logits = {
        side: tower(features[key]) for side, (tower, key) in towers.items() if key in features
    }
    recall = eh.metrics.CorpusRecall(lambda: items(tf.range(ITEMS)), None, top_k=[10, 100])
    head = eh.RetrievalHead(WIDTH, sampling_probability_column="frequency", extra_metrics=[recall])
    optimizer = tf.keras.optimizers.Adagrad(1.0, initial_accumulator_value=1e-4)
    return head.create_estimator_spec(features, mode, logits, labels, optimizer)


def main(exports: str = "exports") -> dict[str, float]:
    table = choices(24_000)
    estimator = eh.Estimator(model_fn, config=eh.RunConfig(tf_random_seed=0))
    estimator.train(input_fn(table, slice(20_000), epochs=2))
    results = estimator.evaluate(input_fn(table, slice(20_000, None)))
    print({key: round(float(value), 3) for key, value in results.items() if "corpus" in key})
    for key in ("user", "item"):
        spec = {key: tf.TensorSpec([None], tf.int64)}
        receiver = eh.export.build_raw_serving_input_receiver_fn(spec)
        print(estimator.export_saved_model(Path(exports, key), receiver).decode())
    return results


if __name__ == "__main__":
    main(*sys.argv[1:])
