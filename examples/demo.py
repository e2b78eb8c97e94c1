"""Trains, evaluates, exports and serves three heads on the data that scikit-learn bundles.

    python examples/demo.py                        # This library's Estimator, on any TensorFlow.
    python examples/demo.py --runner=tf.estimator  # The real one, on TensorFlow 2.15.

The data sets are Breast Cancer Wisconsin (Wolberg, Street and Mangasarian), the UCI handwritten
digits (Alpaydin and Kaynak) and the diabetes study of Efron, Hastie, Johnstone and Tibshirani.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow reads this as it loads.

import dataclasses
import tempfile
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from absl import app, flags, logging
from sklearn import datasets, linear_model, metrics, model_selection, pipeline, preprocessing

import estimator_heads as eh

RUNNER = flags.DEFINE_enum("runner", "eh", ["eh", "tf.estimator"], "Whose Estimator to use.")
CPUS = ["/cpu:0", "/cpu:1"]


@dataclasses.dataclass
class Job:
    title: str
    x: np.ndarray
    y: np.ndarray
    head: eh.Head
    shown: str  # The prediction to print.
    baseline: object
    scorers: dict[str, Callable]  # By the key of the head's metric.
    hidden_units: int = 0
    learning_rate: float = 0.01
    devices: list[str] | None = None


def jobs():
    accuracy = metrics.get_scorer("accuracy")
    cancer = datasets.load_breast_cancer()
    yield Job(
        "Breast cancer",
        cancer.data,
        cancer.target_names[cancer.target],
        eh.BinaryClassHead(label_vocabulary=sorted(cancer.target_names)),
        "classes",
        linear_model.LogisticRegression(),
        {"accuracy": accuracy, "auc": metrics.get_scorer("roc_auc")},
    )
    yield Job(
        "Digits, on two towers",
        *datasets.load_digits(return_X_y=True),
        eh.MultiClassHead(10, extra_metrics=[eh.metrics.F1("macro")]),
        "class_ids",
        linear_model.LogisticRegression(max_iter=1000),
        {"accuracy": accuracy, "f1/macro": metrics.get_scorer("f1_macro")},
        hidden_units=128,
        devices=CPUS,
    )
    yield Job(
        "Diabetes",
        *datasets.load_diabetes(return_X_y=True),
        eh.RegressionHead(extra_metrics=[eh.metrics.R2(), eh.metrics.MAE()]),
        "predictions",
        linear_model.LinearRegression(),
        {
            "r2": metrics.get_scorer("r2"),
            "mae": metrics.make_scorer(metrics.mean_absolute_error),
        },
        learning_rate=0.5,
    )


def make_model_fn(job, scaler):
    def model_fn(features, labels, mode):
        x = (features["x"] - scaler.mean_) / scaler.scale_
        if job.hidden_units:
            x = tf.keras.layers.Dense(job.hidden_units, "relu")(x)
        logits = tf.keras.layers.Dense(job.head.logits_dimension)(x)
        return job.head.create_estimator_spec(
            features,
            mode,
            logits,
            labels,
            optimizer=lambda: tf.keras.optimizers.Adam(job.learning_rate),
            regularization_losses=[eh.l1_l2_penalty(l2=1e-3, exclude=["bias"])],
        )

    return eh.replicate_model_fn(model_fn, devices=job.devices) if job.devices else model_fn


def rows(x, y):
    return tf.data.Dataset.from_tensor_slices(({"x": x}, y))


def run(job, runner, directory):
    split = model_selection.train_test_split(job.x.astype(np.float32), job.y, random_state=0)
    x, test_x, y, test_y = split
    baseline = pipeline.make_pipeline(preprocessing.StandardScaler(), job.baseline).fit(x, y)

    tf.keras.utils.set_random_seed(0)
    sessions = tf.compat.v1.ConfigProto(device_count={"CPU": len(CPUS)})
    config = runner.RunConfig(directory, tf_random_seed=0, session_config=sessions)
    estimator = runner.Estimator(make_model_fn(job, baseline[0]), config=config)
    estimator.train(lambda: rows(x, y).shuffle(len(x)).repeat().batch(128), steps=1000)
    results = estimator.evaluate(lambda: rows(test_x, test_y).batch(128))
    print(f"\n{job.title}\n  {'held out':12}{type(job.head).__name__:>16}{'scikit-learn':>14}")
    for key, scorer in job.scorers.items():
        print(f"  {key:12}{results[key]:16.3f}{scorer(baseline, test_x, test_y):14.3f}")

    columns = {"x": tf.io.FixedLenFeature(x.shape[1:], tf.float32)}
    receiver_fn = eh.export.build_parsing_serving_input_receiver_fn(columns)
    served = tf.saved_model.load(estimator.export_saved_model(f"{directory}/export", receiver_fn))
    answers = served.signatures["predict"](examples=serialized(test_x[:3]))[job.shown]
    print("  exported:", ", ".join(sorted(served.signatures)))
    print("  reloaded:", *map(as_text, answers.numpy()[:, 0]), "for", *map(as_text, test_y[:3]))


def serialized(x):
    examples = [tf.train.Example() for _ in x]
    for example, row in zip(examples, x, strict=True):
        example.features.feature["x"].float_list.value.extend(row)
    return tf.constant([example.SerializeToString() for example in examples])


def as_text(value):
    return tf.compat.as_text(value) if isinstance(value, str | bytes) else f"{value:.0f}"


def main(_):
    logging.set_verbosity(logging.ERROR)
    tf.get_logger().setLevel("ERROR")
    if RUNNER.value == "tf.estimator" and not hasattr(tf, "estimator"):
        raise app.UsageError(f"tf.estimator needs TensorFlow 2.15, got {tf.__version__}.")
    print(f"TensorFlow {tf.__version__}, {RUNNER.value}.Estimator")
    for job in jobs():
        with tempfile.TemporaryDirectory() as directory:
            run(job, eh if RUNNER.value == "eh" else tf.estimator, directory)


if __name__ == "__main__":
    app.run(main)
