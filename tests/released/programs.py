"""Programs that store things. The release ran them once, and the tests go on from what it left.

They use only released names, and must not change: `make_fixtures.py` could not run them again.
"""

import numpy as np
import tensorflow as tf

import estimator_heads as eh
from tests.export import serving_rules

v1, layers, optimizers = tf.compat.v1, tf.keras.layers, tf.keras.optimizers
KERAS = "keras_3" if hasattr(tf.keras, "ops") else "keras_2"

X = np.sin(np.arange(24, dtype=np.float32)).reshape(8, 3)
WORDS = ["low", "middle", "high"]
IDS = np.arange(8) % 3
RECEIVER = eh.export.build_parsing_serving_input_receiver_fn(
    {"x": tf.io.FixedLenFeature([3], tf.float32)}
)


def body():
    # Keras 2 keeps no state for dropout, so its masks start over with each run.
    rate = 0.25 if KERAS == "keras_3" else 0.0
    hidden = [layers.Dense(4, "tanh"), layers.BatchNormalization(momentum=0.5)]
    return tf.keras.Sequential(
        [tf.keras.Input([3], name="x"), *hidden, layers.Dropout(rate, seed=1), layers.Dense(3)]
    )


def head(**options):
    return eh.MultiClassHead(
        3, label_vocabulary=WORDS, extra_metrics=[eh.metrics.F1("macro")], **options
    )


def batches():
    return tf.data.Dataset.from_tensors(({"x": X}, IDS)).repeat(3)


# The runner's `model_dir`.


def with_head(make_optimizer):
    def model_fn(features, labels, mode):
        logits = body()(features["x"], training=mode == eh.ModeKeys.TRAIN)
        return head().create_estimator_spec(features, mode, logits, labels, make_optimizer)

    return model_fn


def without_head(features, labels, mode):
    layer = layers.Dense(1)
    loss = tf.reduce_mean((layer(features["x"])[:, 0] - tf.cast(labels, tf.float32)) ** 2)
    if mode != eh.ModeKeys.TRAIN:
        return eh.EstimatorSpec(mode, loss=loss)
    weights = v1.trainable_variables()
    pairs = zip(tf.gradients(loss, weights), weights, strict=True)
    return eh.EstimatorSpec(mode, loss=loss, train_op=optimizers.Adam(0.05).apply_gradients(pairs))


def scaled_sgd():
    schedule = optimizers.schedules.ExponentialDecay(0.1, 1, 0.9)
    return tf.keras.mixed_precision.LossScaleOptimizer(optimizers.SGD(schedule, momentum=0.5))


MODEL_FNS = {
    "keras_adam": with_head(lambda: optimizers.Adam(0.05)),
    "loss_scale": with_head(scaled_sgd),
    "v1_adam": with_head(lambda: v1.train.AdamOptimizer(0.05)),
    "without_head": without_head,
    "towers": eh.replicate_model_fn(
        with_head(lambda: optimizers.Adagrad(0.1)), devices=["/cpu:0", "/cpu:1"]
    ),
}
if KERAS == "keras_2":
    MODEL_FNS["legacy_adam"] = with_head(lambda: optimizers.legacy.Adam(0.05))


def estimator(name, model_dir):
    config = eh.RunConfig(
        session_config=v1.ConfigProto(device_count={"CPU": 2}),
        keep_checkpoint_max=1,
        checkpoint_save_graph_def=False,
    )
    return eh.Estimator(MODEL_FNS[name], model_dir, config)


def continue_model_dir(name, model_dir):
    model = estimator(name, model_dir).train(batches)
    return {"loss": float(model.evaluate(batches)["loss"]), "names": model.get_variable_names()}


# The head in a `.keras` file, and the loop's checkpoints.


@eh.training.serializable
def released_loss(labels, logits):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels[:, 0], logits)[:, None] * 2


def head_model():
    model = eh.training.HeadModel(body(), head(loss_fn=released_loss))
    model.compile(optimizers.Adam(0.05))
    return model


def continue_keras_file(path):
    model = tf.keras.models.load_model(path)
    model.fit(batches(), shuffle=False, verbose=0)
    return model.evaluate(batches(), return_dict=True, verbose=0)


def continue_loop(directory):
    model = head_model()
    checkpoints = eh.training.Checkpoints(model, directory, keep=1)
    eh.training.train_epoch(model, batches(), checkpoints=checkpoints, verbose=False)
    return {**eh.training.evaluate(model, batches(), verbose=False), "epoch": checkpoints.epoch}


# SavedModel signatures.


def served(directory):
    """Each signature's method, inputs and outputs, with the values that it gives for `X`."""

    def described(infos):
        return {
            key: [info.dtype, [dim.size for dim in info.tensor_shape.dim]]
            for key, info in infos.items()
        }

    with serving_rules.served(directory) as model:
        outputs = model.check({"examples": serving_rules.examples(x=X)})
        return {
            name: {
                "method": model.method(name),
                "inputs": described(signature.inputs),
                "outputs": described(signature.outputs),
                "values": {
                    key: (value.astype(str) if value.dtype == object else value).tolist()
                    for key, value in outputs[name].items()
                },
            }
            for name, signature in model.signatures.items()
        }
