"""What to do about an old name that is missing. `estimator-heads check` repeats it."""

from typing import NamedTuple

EXTRAS = {"tensorboard": "tensorboard", "tf_keras": "tf-keras", "tf_slim": "tf-slim"}
"""The extra that installs each package."""


class Advice(NamedTuple):
    """Some sentences, and the flag or the extra that they recommend, if any."""

    text: str
    remedy: str = ""


class MissingNameError(AttributeError):
    def __init__(self, problem: str, advice: Advice) -> None:
        super().__init__(f"{problem} {advice.text}")
        self.remedy = advice.remedy


def _or_the_original(text: str) -> Advice:
    return Advice(f"{text} Or `estimator-heads run --original` has it.", "--original")


USE_TF1 = Advice("It is TensorFlow 1's: run the program with `estimator-heads run --tf1`.", "--tf1")
USE_KERAS_2 = Advice(
    "It needs Keras 2: install tf-keras, and run the program with `estimator-heads run` or with "
    "TF_USE_LEGACY_KERAS=1.",
    "tf-keras",
)
_TREES = Advice("Use TensorFlow Decision Forests, or a DNNClassifier.")
_DECODER = Advice("Write the decoder as a loop over a Keras RNN cell.")
_TOOLKIT = Advice("Use the TensorFlow Model Optimization Toolkit.")
_BY_START = {
    "BoostedTrees": _TREES,
    "boosted_trees": _TREES,
    "KMeans": _or_the_original("Use scikit-learn's MiniBatchKMeans."),
    "LinearSDCA": _or_the_original('Give the linear model optimizer="Ftrl".'),
    "RNNClassifier": _or_the_original("Write a model_fn with a Keras RNN."),
    "RNNEstimator": _or_the_original("Write a model_fn with a Keras RNN."),
}
_BY_PATH = {
    "contrib.cudnn_rnn": Advice("Use Keras's LSTM or GRU, which choose cuDNN by themselves."),
    "contrib.image": Advice("Use tf.image, or Keras's image layers."),
    "contrib.learn": Advice("Use tf.estimator, whose train_and_evaluate replaced Experiment."),
    "contrib.legacy_seq2seq": _DECODER,
    "contrib.model_pruning": _TOOLKIT,
    "contrib.opt": Advice("Use a Keras optimizer, which has weight decay and moving averages."),
    "contrib.quantize": _TOOLKIT,
    "contrib.seq2seq": _DECODER,
    "contrib.tensorrt": Advice("Convert the export with TensorRT's own tools."),
    "contrib": Advice(
        "Only a part of tf.contrib is here, which docs/migration.md lists. Rewrite this with "
        "tf.estimator, tf.data or Keras."
    ),
    "keras_2": USE_KERAS_2,
    "python": Advice("TensorFlow has deleted this private name. Use its public API."),
    "": Advice("If the real package has it, `estimator-heads run --original` does.", "--original"),
}


def for_a_name(module_key: str, name: str) -> Advice:
    """`module_key` is one of `old_names.MODULES`."""
    by_name = (advice for start, advice in _BY_START.items() if name.startswith(start))
    path = f"{module_key}.{name}."
    by_path = (x for key, x in _BY_PATH.items() if not key or path.startswith(f"{key}."))
    return next(by_name, None) or next(by_path)


def for_a_package(package: str) -> Advice | None:
    if (extra := EXTRAS.get(package)) is None:
        return None
    return Advice(f"It needs {extra}: pip install 'estimator-heads[{extra},tf-keras]'.", extra)
