"""Train one model in several processes, on one host or many.

    tfmgpu launch --workers=2 -- python keras_cluster.py

`srun` and `mpiexec` start it too. On its own, it trains on this host.
"""

import keras
import numpy as np

import tfmgpu

strategy = tfmgpu.MultiWorkerMirroredStrategy()  # Before any tensor, model or dataset.

# Synthetic data, the same on every worker: a sine wave.
x = np.random.default_rng(0).uniform(-3, 3, size=(1280, 1)).astype("float32")

with strategy.scope():
    model = keras.Sequential(
        [keras.Input((1,)), keras.layers.Dense(32, "tanh"), keras.layers.Dense(1)]
    )
    model.compile(keras.optimizers.Adam(0.02), "mse")
model.fit(x, np.sin(x), batch_size=64, epochs=5, verbose=2)  # Only worker 0 shows progress.
if strategy.process_group.is_chief:
    model.save("sine.keras")
