"""Every layer that Keras exports is compared with eager Keras, if it has state or randomness."""

import functools
import inspect
import re
import sys

import numpy as np
import pytest
import tensorflow as tf

from tests.graphs import v1
from tests.keras_graph import harness
from tests.keras_graph.harness import NATIVE, assert_as_eager, layers
from tests.stacks import KERAS_3

pytestmark = pytest.mark.tf_keras

ALL = {
    kind.__name__: kind
    for kind in vars(layers).values()
    if inspect.isclass(kind) and issubclass(kind, layers.Layer) and kind is not layers.Layer
}
WRITES = re.compile(r"\.assign\w*\(|add_update\(|def adapt\(")
DRAWS = re.compile(r"SeedGenerator\(|_random_generator\b|tf\.random\.|[dD]ropout\(|dropout_mask")


def source_of(kind):
    """The code of a layer's class and its bases, short of the plain `Layer` and of loading."""
    bases = [base for base in kind.__mro__ if base not in layers.Layer.__mro__]
    members = [
        member
        for base in bases
        if base.__name__ not in ("Layer", "BaseRandomLayer", "DataLayer")
        and base.__module__ in sys.modules
        for name, member in vars(base).items()
        if inspect.isfunction(member) and "load_own" not in name and "quantize" not in name
    ]
    return "".join(inspect.getsource(member) for member in members)


ROWS, SEQUENCES, IMAGES = (4, 3), (4, 3, 3), (2, 6, 6, 3)
VIDEOS, VOLUMES = (2, 2, 3, 3, 2), (2, 2, 2, 2, 2, 1)
NOISY = {"dropout": 0.3, "recurrent_dropout": 0.3}


def of(shape, *args, **options):
    return lambda kind: (kind(*args, **options), shape, lambda layer, x: layer(x, training=True))


def attention(*args, **options):
    def call(layer, x):
        return layer(x, x, training=True) if args else layer([x, x], training=True)

    return lambda kind: (kind(*args, dropout=0.3, **options), SEQUENCES, call)


def cell(kind):
    return of(SEQUENCES, kind(2, **NOISY), stateful=True)(layers.RNN)


def recurrent(shape, *args):
    return of(shape, *args, stateful=True, **NOISY)


CASES = {
    "BatchNormalization": of(ROWS, momentum=0.5),
    "BatchNormalization-renorm": of(ROWS, momentum=0.5, renorm=True, renorm_momentum=0.5),
    "BatchNormalization-images": of(IMAGES, momentum=0.5),
    "SpectralNormalization": lambda kind: of(ROWS, layers.Dense(2))(kind),
    **dict.fromkeys(["Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise"], of(ROWS, 0.4)),
    "SpatialDropout1D": of((8, 2, 8), 0.4),
    "SpatialDropout2D": of((8, 2, 2, 8), 0.4),
    "SpatialDropout3D": of((8, 2, 2, 2, 8), 0.4),
    **dict.fromkeys(["Attention", "AdditiveAttention"], attention()),
    "MultiHeadAttention": attention(2, 2),
    "GroupedQueryAttention": attention(2, 2, 1),
    **dict.fromkeys(["SimpleRNN", "GRU", "LSTM"], recurrent(SEQUENCES, 2)),
    **dict.fromkeys(["SimpleRNNCell", "GRUCell", "LSTMCell"], cell),
    "RNN": lambda kind: of(SEQUENCES, layers.GRUCell(2), stateful=True)(kind),
    "Bidirectional": lambda kind: of(SEQUENCES, layers.LSTM(2, stateful=True))(kind),
    "ConvLSTM1D": recurrent((2, 2, 3, 2), 2, 2),
    "ConvLSTM2D": recurrent(VIDEOS, 2, 2),
    "ConvLSTM3D": recurrent(VOLUMES, 2, 1),
    "RandomCrop": of(IMAGES, 3, 3),
    "Mosaic": of((4, 6, 6, 3)),
    "RandomFlip": of((16, 3, 3, 1)),
    "RandomTranslation": of(IMAGES, 0.3, 0.3),
    "RandomShear": of(IMAGES, 0.3, 0.3),
    "RandomPosterization": of(IMAGES, [2, 6], value_range=(0, 1)),
    "RandomColorJitter": of(IMAGES, (0, 1), 0.3, 0.3, 0.3, 0.3),
    "RandomGaussianBlur": of(IMAGES, 1.0, 3, 1.0, (0, 1)),
    "RandAugment": of(IMAGES, (0, 1), 1),
    "AugMix": of(IMAGES, (0, 1), 1, 1),
    "Solarization": of(IMAGES, 0.3, 0.3, (0, 1)),
    **dict.fromkeys(["CutMix", "MixUp", "RandomErasing", "RandomGrayscale"], of(IMAGES)),
    **dict.fromkeys(["RandomPerspective", "RandomElasticTransform"], of(IMAGES)),
    **dict.fromkeys(
        ["RandomRotation", "RandomZoom", "RandomHeight", "RandomWidth"], of(IMAGES, 0.4)
    ),
    **dict.fromkeys(
        [
            *("RandomBrightness", "RandomContrast", "RandomHue", "RandomSaturation"),
            *("RandomSharpness", "RandomColorDegeneration", "RandomInvert"),
        ],
        of(IMAGES, 0.5),
    ),
}
# These change only in `adapt`, which test_start_values.py shows to work or be refused by name.
ADAPTED = {"Normalization", "Discretization", "IntegerLookup", "StringLookup", "TextVectorization"}
# These run the program's own function, and keep nothing of their own.
WRAPPERS = {"Lambda", "JaxLayer", "FlaxLayer"}
# Each of these builds a dozen other layers.
LARGE = {"AugMix", "RandAugment"}
# In any graph this draws for the augmentations that it skips too, so its oracle is a tf.function.
DRAWS_MORE_WHEN_TRACED = {"AugMix"}

SOURCES = {name: source_of(kind) for name, kind in ALL.items()}
RANDOM = {name for name, source in SOURCES.items() if DRAWS.search(source)}
STATEFUL = {name for name, source in SOURCES.items() if WRITES.search(source)}
PRESENT = [name for name in CASES if name.partition("-")[0] in ALL]


def test_no_layer_with_state_or_randomness_is_left_out():
    assert {"Dropout", "LSTMCell", "RandomFlip"} <= RANDOM
    assert {"BatchNormalization", "LSTM", "Normalization"} <= STATEFUL
    assert (RANDOM | STATEFUL) - CASES.keys() - ADAPTED - WRAPPERS == set()
    assert all(hasattr(ALL[name], "adapt") for name in ADAPTED)


def batches_for(case):
    shape = case[1]
    return list(np.random.default_rng(0).uniform(size=(4, *shape)).astype(np.float32))


def made(name):
    return CASES[name](ALL[name.partition("-")[0]])


def without_noise(layer):
    for each in (layer, getattr(layer, "cell", layer)):
        for name in ("dropout", "recurrent_dropout"):
            vars(each)[name] = 0.0


@pytest.mark.parametrize("name", PRESENT)
@pytest.mark.slow
def test_outputs_and_state_are_eager_keras_across_a_restart(name, tmp_path):
    """Keras 2 draws with TensorFlow's own random ops, whose numbers no two runs share."""
    is_recurrent = issubclass(ALL[name.partition("-")[0]], layers.RNN) or name.endswith("Cell")
    if not KERAS_3 and name in RANDOM and not is_recurrent:
        pytest.skip("the next test covers it")

    calls = 1 if name in LARGE else 2

    def make_step():
        layer, _, call = made(name)
        if not KERAS_3 and is_recurrent:
            without_noise(layer)
        if name in DRAWS_MORE_WHEN_TRACED and tf.executing_eagerly():
            call = tf.function(call, autograph=False)
        return lambda x: [
            *(call(layer, x) for _ in range(calls)),
            *map(tf.identity, layer.variables),
        ]

    assert_as_eager(make_step, batches_for(made(name)), tmp_path, NATIVE, 1e-4)


@pytest.mark.keras_2
@pytest.mark.parametrize("name", [name for name in PRESENT if name in RANDOM])
@pytest.mark.slow
def test_keras_2_draws_anew_in_each_step_and_repeats_under_a_seed(name, tmp_path):
    def make_step():
        layer, _, call = made(name)
        return lambda x: call(layer, x)

    same = batches_for(made(name))[:1] * 8
    # TensorFlow's random op gives its numbers to a loop's iterations in the order that they come.
    one_thread = v1.ConfigProto(inter_op_parallelism_threads=-1)
    runner = functools.partial(harness.ours, session_config=one_thread)
    first, second = (harness.in_a_model_fn(make_step, same, tmp_path / x, runner) for x in "ab")
    assert len({output.tobytes() for output in first}) > 1
    assert [output.tolist() for output in first] == [output.tolist() for output in second]
