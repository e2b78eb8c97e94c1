"""Predicts clicks and conversions, and evaluates them by country and within each user.

The data are simulated. Some users click far more than others, which flatters the plain AUC: to
rank one user's items, only the AUC within users counts. One country's clicks are mostly chance,
which only its slice shows.

    python examples/clicks.py evaluation.png
"""

import sys

import numpy as np
import pandas as pd
import tensorflow as tf

import estimator_heads as eh

USERS, ITEMS = 400, 60
SHARES = {"Brazil": 0.35, "Germany": 0.25, "India": 0.2, "México": 0.12, "Norway": 0.08}


def impressions(rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    eagerness, appeal, value = (rng.normal(size=size) for size in (USERS, ITEMS, ITEMS))
    user, item = rng.integers(USERS, size=rows), rng.integers(ITEMS, size=rows)
    country = rng.choice(list(SHARES), USERS, p=list(SHARES.values()))[user]
    interest = (eagerness[user] + appeal[item]) * np.where(country == "Norway", 0.2, 1) - 1.5
    click = rng.logistic(size=rows) < interest
    conversion = click & (rng.logistic(size=rows) < value[item] - 1)
    return pd.DataFrame(
        {"user": user, "item": item, "country": country, "click": click, "conversion": conversion}
    )


def input_fn(table: pd.DataFrame, epochs: int):
    features = {name: table[name].to_numpy() for name in ("user", "item", "country")}
    # A conversion is only seen after a click, so the other rows weigh nothing for that task.
    features["seen"] = np.stack([np.ones(len(table)), table["click"]], 1)
    labels = table[["click", "conversion"]].to_numpy(np.float32)
    return lambda: tf.data.Dataset.from_tensor_slices((features, labels)).repeat(epochs).batch(512)


def model_fn(features, labels, mode):
    users = tf.keras.layers.Embedding(USERS, 2)(features["user"])
    items = tf.keras.layers.Embedding(ITEMS, 2)(features["item"])
    head = eh.MultiTaskBinaryHead(
        ["click", "conversion"],
        weight_column="seen",
        slices={"country": list(SHARES)},
        extra_metrics=[
            eh.metrics.GroupedAUC("user"),
            eh.metrics.NormalizedEntropy(),
            eh.metrics.Curves(),
        ],
    )
    optimizer = tf.keras.optimizers.Adagrad(1.0, initial_accumulator_value=0.001)
    return head.create_estimator_spec(features, mode, users + items, labels, optimizer)


def main(picture: str) -> dict[str, float]:
    table = impressions(80_000)
    estimator = eh.Estimator(model_fn, config=eh.RunConfig(tf_random_seed=0))
    estimator.train(input_fn(table[:60_000], epochs=3))
    results = estimator.evaluate(input_fn(table[60_000:], epochs=1))
    eh.plots.draw(results, picture, metrics=["auc/click", "grouped_auc/click", "auc/conversion"])
    return results


if __name__ == "__main__":
    results = main(sys.argv[1] if len(sys.argv) > 1 else "evaluation.png")
    for key in ("auc/click", "grouped_auc/click", "auc/click/country=Norway", "auc/conversion"):
        print(f"{key}: {results[key]:.3f}")
