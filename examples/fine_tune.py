"""Fine-tunes a pretrained encoder with LoRA, to tag the names of people and places in sentences.

    pip install ".[keras-hub]"
    python examples/fine_tune.py                  # Downloads all-MiniLM-L6-v2, of 90 MB.
    python examples/fine_tune.py --preset=FOLDER  # Any BERT that keras-hub can load.

The sentences are made from templates, and the test's names are ones that training never sees.
"""

import itertools
import tempfile

import keras
import keras_hub
import numpy as np
import tensorflow as tf
from absl import app, flags

import estimator_heads as eh

PRESET = flags.DEFINE_string(
    "preset", "hf://sentence-transformers/all-MiniLM-L6-v2", "The encoder."
)
MODEL_DIR = flags.DEFINE_string("model_dir", None, "Defaults to a new temporary directory.")
STEPS = flags.DEFINE_integer("steps", 60, "How many steps to train for.")

TAGS, IGNORED, LENGTH = ["other", "person", "place"], -100, 16
TEMPLATES = ["person flew to place", "in place we met person", "person has never seen place"]
TRAINING = ("anna omar mei jorge priya tom", "paris lagos oslo lima cairo osaka")
TEST = ("ivan fatima lucy", "nairobi dublin hanoi")


def model_fn(features, labels, mode):
    encoder = keras_hub.models.Backbone.from_preset(PRESET.value)
    encoder.enable_lora(rank=4)  # This freezes all but a few small matrices.
    tokens = encoder(features, training=mode == eh.ModeKeys.TRAIN)["sequence_output"]
    logits = keras.layers.Dense(len(TAGS), name="tags")(tokens)
    head = eh.MultiClassHead(len(TAGS), label_vocabulary=TAGS, ignore_label=IGNORED)
    return head.create_estimator_spec(features, mode, logits, labels, keras.optimizers.Adam(0.01))


def tagged(tokenizer, template, names):
    """Token ids and tags. Only a word's first piece has a tag, and the padding has none."""
    ids, tags = [tokenizer.cls_token_id], [IGNORED]
    for word in template.split():
        pieces = np.asarray(tokenizer(names.get(word, word))).tolist()
        ids += pieces
        tags += [TAGS.index(word) if word in names else 0] + [IGNORED] * (len(pieces) - 1)
    ids.append(tokenizer.sep_token_id)
    return ids + [0] * (LENGTH - len(ids)), tags + [IGNORED] * (LENGTH - len(tags))


def make_input_fn(tokenizer, people, places):
    cases = itertools.product(TEMPLATES, people.split(), places.split())
    rows = [tagged(tokenizer, text, {"person": who, "place": where}) for text, who, where in cases]
    ids, tags = np.int32(rows).swapaxes(0, 1)
    features = {"token_ids": ids, "segment_ids": 0 * ids, "padding_mask": np.int32(ids > 0)}
    return lambda: tf.data.Dataset.from_tensor_slices((features, tags)).shuffle(len(ids)).batch(16)


def main(_):
    tokenizer = keras_hub.tokenizers.Tokenizer.from_preset(PRESET.value)
    train, test = (make_input_fn(tokenizer, *names) for names in (TRAINING, TEST))
    estimator = eh.Estimator(model_fn, MODEL_DIR.value or tempfile.mkdtemp())
    estimator.train(lambda: train().repeat(), max_steps=STEPS.value)
    print(f"accuracy: {estimator.evaluate(test)['accuracy']:.3f}")


if __name__ == "__main__":
    app.run(main)
