"""The fine-tuning example, on a tiny encoder that is made here. `make test-keras-hub` runs it."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from tests.stacks import ROOT, child_environment

pytestmark = pytest.mark.slow


def test_the_example_trains_the_lora_matrices_and_leaves_the_encoder_alone(tmp_path):
    hub = pytest.importorskip("keras_hub", exc_type=ImportError)
    from examples import fine_tune

    text = " ".join([*fine_tune.TEMPLATES, *fine_tune.TRAINING, *fine_tune.TEST])
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(text.split()))]
    tf.keras.utils.set_random_seed(0)
    encoder = hub.models.BertBackbone(len(words), 1, 2, 32, 32, max_sequence_length=16)
    for part in (encoder, hub.tokenizers.BertTokenizer(words)):
        part.save_to_preset(tmp_path / "preset")
    model_dir = str(tmp_path / "model")
    flags = [f"--preset={tmp_path / 'preset'}", f"--model_dir={model_dir}", "--steps=200"]
    command = [sys.executable, ROOT / "examples/fine_tune.py", *flags]
    ran = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert float(ran.stdout.split("accuracy: ")[1]) > 0.7  # Tagging no name at all gives 0.57.

    def saved(ending):
        names = [name for name, _ in tf.train.list_variables(model_dir) if name.endswith(ending)]
        return tf.train.load_variable(model_dir, names[0])

    assert np.abs(saved("query/lora_kernel_b")).max() > 0.01  # It starts at 0.
    assert (saved("token_embedding/embeddings") == encoder.token_embedding.get_weights()[0]).all()
