"""Predicts clicks and conversions, and evaluates them by country and within each user.

The data are simulated. Some users click far more than others, which flatters the plain AUC: to
rank one user's items, only the AUC within users counts. One country's clicks are mostly chance,
which only its slice shows. The model is then compared with one that has seen a tenth of the rows.

    python examples/clicks.py evaluation.png comparison.png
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


def make_head() -> eh.Head:
    return eh.MultiTaskBinaryHead(
        ["click", "conversion"],
        weight_column="seen",
        slices={"country": list(SHARES)},
        intervals="user",  # One user's rows are not independent.
        extra_metrics=[
            eh.metrics.GroupedAUC("user"),
            eh.metrics.NormalizedEntropy(),
            eh.metrics.BestF1(),
            eh.metrics.Curves(),
        ],
    )


def model_fn(features, labels, mode):
    users = tf.keras.layers.Embedding(USERS, 2)(features["user"])
    items = tf.keras.layers.Embedding(ITEMS, 2)(features["item"])
    optimizer = tf.keras.optimizers.Adagrad(1.0, initial_accumulator_value=0.001)
    return make_head().create_estimator_spec(features, mode, users + items, labels, optimizer)


def trained(table: pd.DataFrame, epochs: int) -> eh.Estimator:
    estimator = eh.Estimator(model_fn, config=eh.RunConfig(tf_random_seed=0))
    return estimator.train(input_fn(table, epochs))


def main(evaluation: str = "evaluation.png", differences: str = "comparison.png") -> dict:
    table = impressions(80_000)
    held_out = input_fn(table[60_000:], epochs=1)
    old, new = trained(table[:6_000], epochs=3), trained(table[:60_000], epochs=3)

    results = new.evaluate(held_out)
    shown = ["auc/click", "grouped_auc/click", "auc/conversion"]
    eh.plots.draw(results, evaluation, metrics=shown)
    for key in (*shown, "auc/click/country=Norway", "best_f1/click", "best_f1/threshold/click"):
        low, high = results[f"{key}/low"], results[f"{key}/high"]
        print(f"{key}: {results[key]:.3f} ({low:.3f} to {high:.3f})")

    comparison = eh.compare(old, new, held_out, make_head())
    eh.plots.draw(comparison, differences, metrics=shown)
    print(comparison.to_dataframe().loc[shown].round(3))
    return results


if __name__ == "__main__":
    main(*sys.argv[1:])
