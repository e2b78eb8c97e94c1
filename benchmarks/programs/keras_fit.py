"""What a rewrite in Keras gives: `keras_fit.py <model> <dropout> <steps> <epochs>`, on JAX."""

import json
import os
import sys
import time

os.environ["KERAS_BACKEND"] = "jax"

import keras

from benchmarks import keras_models

name, dropout, (steps, epochs) = sys.argv[1], float(sys.argv[2]), map(int, sys.argv[3:])
model, times = keras_models.MODELS[name](dropout), []
model.compile(keras.optimizers.Adam(epsilon=1e-3), keras.losses.SparseCategoricalCrossentropy(True))
watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: times.append(time.perf_counter()))
model.fit(
    keras_models.batches(name), epochs=epochs, steps_per_epoch=steps, callbacks=[watch], verbose=0
)
kernel = model.get_layer("last").kernel.numpy().tolist()
print(json.dumps({"last kernel": kernel, "times": times}))
