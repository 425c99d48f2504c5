"""Train an ordinary Keras model on all GPUs, after checking that the answer is one device's."""

import keras
import numpy as np
import tensorflow as tf

import tfmgpu

if not tf.config.list_physical_devices("GPU"):
    tfmgpu.configure_devices(cpu_devices=2)

# Synthetic data: is a point inside the unit circle?
points = np.random.default_rng(0).normal(size=(2000, 2)).astype("float32")
inside = (np.linalg.norm(points, axis=1) < 1).astype("float32")


def build_model():
    hidden = [keras.layers.Dense(32, "relu"), keras.layers.Dropout(0.1)]
    model = keras.Sequential([keras.Input((2,)), *hidden, keras.layers.Dense(1, "sigmoid")])
    model.compile(
        keras.optimizers.Adam(0.03, clipnorm=1.0), "binary_crossentropy", metrics=["accuracy"]
    )
    return model


strategy = tfmgpu.MirroredStrategy()
print(tfmgpu.verify(build_model, points, inside, batch_size=100, strategy=strategy))

with strategy.scope():
    model = build_model()
model.fit(points, inside, batch_size=100, epochs=5, validation_split=0.2, verbose=2)
