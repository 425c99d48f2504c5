"""Train with little traffic between devices: average the weights every fourth step."""

import keras
import numpy as np
import tensorflow as tf

import tfmgpu

if not tf.config.list_physical_devices("GPU"):
    tfmgpu.configure_devices(cpu_devices=2)

# Synthetic data: a sine wave.
x = np.random.default_rng(0).uniform(-3, 3, size=(2560, 1)).astype("float32")

strategy = tfmgpu.PeriodicAveragingStrategy(
    averaging_frequency=4, warmup_steps=10, outer_momentum=0.5
)
with strategy.scope():
    model = keras.Sequential(
        [keras.Input((1,)), keras.layers.Dense(32, "tanh"), keras.layers.Dense(1)]
    )
    model.compile(keras.optimizers.Adam(0.02), "mse")
model.fit(x, np.sin(x), batch_size=64, epochs=5, validation_split=0.2, verbose=2)
