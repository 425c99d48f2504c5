"""Split an encoder-decoder of 2 + 2 LSTM layers over four devices, by changing one line.

Without GPUs it runs on four logical CPU devices.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tfmgpu

if not tf.config.list_physical_devices("GPU"):
    tfmgpu.configure_devices(cpu_devices=4)

# The task is to reverse a row of digits. The decoder sees the answer so far, after a 10.
digits = np.random.default_rng(0).integers(0, 10, (1024, 4))
answers = digits[:, ::-1]
so_far = np.pad(answers[:, :-1], ((0, 0), (1, 0)), constant_values=10)


def build_model():
    source, target = keras.Input((4,), name="source"), keras.Input((4,), name="target")
    embedding = layers.Embedding(11, 48, name="embedding")
    encoded, decoded = embedding(source), embedding(target)
    for n in range(2):
        encoder = layers.LSTM(48, return_sequences=True, return_state=True, name=f"encoder_{n}")
        decoder = layers.LSTM(48, return_sequences=True, name=f"decoder_{n}")
        encoded, *state = encoder(encoded)
        decoded = decoder(decoded, initial_state=state)
    model = keras.Model([source, target], layers.Dense(10, "softmax", name="softmax")(decoded))
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["acc"])
    return model


strategy = tfmgpu.LayerSplitStrategy()
with strategy.scope():
    model = build_model()

print(strategy.prepare(model, ((digits[:64], so_far[:64]), answers[:64])))  # Optional.
model.fit([digits, so_far], answers, batch_size=64, epochs=8, verbose=2)
