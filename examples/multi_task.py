"""One Keras model, two tasks, and labels that are often missing.

From the mean measurements of the cell nuclei in a biopsy, it predicts the diagnosis and the worst
radius and texture. The data is the Breast Cancer Wisconsin (Diagnostic) set of Wolberg, Street and
Mangasarian, as bundled with scikit-learn. It has every label; this program hides 40% of each task's
in the training rows.

    python examples/multi_task.py [export directory]
"""

import sys
import tempfile

import numpy as np
import tensorflow as tf
from sklearn import datasets, linear_model, metrics, model_selection

import estimator_heads as eh

HIDDEN_SHARE = 0.4
WORST = ["worst radius", "worst texture"]


def load():
    """Training and held-out `(x, labels)`, with the numbers standardized on the training rows."""
    data = datasets.load_breast_cancer()
    train, held_out = model_selection.train_test_split(np.arange(len(data.data)), random_state=0)
    table = ((data.data - data.data[train].mean(0)) / data.data[train].std(0)).astype(np.float32)
    worst = table[:, [list(data.feature_names).index(name) for name in WORST]]
    diagnosis = data.target_names[data.target]
    return [
        (table[rows, :10], {"diagnosis": diagnosis[rows], "worst": worst[rows]})
        for rows in (train, held_out)
    ]


def hide_some(labels):
    """The labels with gaps, and which are left. A gap may hold anything, since its weight is 0."""
    rng = np.random.default_rng(0)
    known = {task: rng.random(len(values)) > HIDDEN_SHARE for task, values in labels.items()}
    gappy = {
        "diagnosis": np.where(known["diagnosis"], labels["diagnosis"], "unknown"),
        "worst": np.where(known["worst"][:, None], labels["worst"], np.nan),
    }
    return gappy, known


def make_model():
    # Dividing by the weights keeps a task's loss on one scale, however many labels it lacks.
    reduction = eh.Reduction.SUM_OVER_WEIGHTS
    diagnosis = eh.BinaryClassHead(
        label_vocabulary=["benign", "malignant"], loss_reduction=reduction, name="diagnosis"
    )
    worst = eh.RegressionHead(
        len(WORST), loss_reduction=reduction, name="worst", extra_metrics=[eh.metrics.RMSE()]
    )
    head = eh.MultiHead([diagnosis, worst])
    hidden = tf.keras.layers.Dense(32, "relu", kernel_regularizer=tf.keras.regularizers.L2(3e-3))
    body = tf.keras.Sequential([hidden, tf.keras.layers.Dense(head.logits_dimension)])
    model = eh.training.HeadModel(body, head)
    model.compile(optimizer=tf.keras.optimizers.Adam(0.005))
    return model


def linear_baselines(x, labels, known, test_x, test_labels):
    """One scikit-learn model for each task, on the rows that have its label."""

    def fitted(model, task):
        return model.fit(x[known[task]], labels[task][known[task]])

    chance = fitted(linear_model.LogisticRegression(), "diagnosis").predict_proba(test_x)[:, 1]
    worst = fitted(linear_model.Ridge(), "worst").predict(test_x)
    return {
        "auc/diagnosis": metrics.roc_auc_score(test_labels["diagnosis"], chance),
        "rmse/worst": metrics.mean_squared_error(test_labels["worst"], worst) ** 0.5,
    }


def main(export_dir):
    """Trains and exports. Returns the held-out results and the baselines'."""
    tf.keras.utils.set_random_seed(0)
    (x, labels), held_out = load()
    labels, known = hide_some(labels)
    weights = {task: rows.astype(np.float32) for task, rows in known.items()}
    training = tf.data.Dataset.from_tensor_slices((x, labels, weights)).shuffle(len(x)).batch(32)

    model = make_model()
    model.fit(training, epochs=30, shuffle=False, verbose=0)
    results = model.evaluate(tf.data.Dataset.from_tensors(held_out), return_dict=True, verbose=0)
    baselines = linear_baselines(x, labels, known, *held_out)
    print(f"{'held out':15}{'one model':>11}{'linear':>9}")
    for key, baseline in baselines.items():
        print(f"{key:15}{results[key]:11.3f}{baseline:9.3f}")

    spec = {"x": tf.io.FixedLenFeature([10], tf.float32)}
    receiver = eh.export.build_parsing_serving_input_receiver_fn(spec)
    served = tf.saved_model.load(model.export_saved_model(export_dir, receiver))
    print("signatures:", ", ".join(sorted(served.signatures)))
    return results, baselines


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if len(sys.argv) > 1 else scratch)
