"""Train your own CNN-LSTM on a price file with periodic averaging, one `fit` an epoch.

    python examples/keras_forecast.py [FILE [COLUMN]]

Without a file, it makes up prices whose returns follow a weekly pattern.
"""

import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers

import tfmgpu

WINDOW, EPOCHS = 20, 5

if not tf.config.list_physical_devices("GPU"):
    tfmgpu.configure_devices(cpu_devices=2)
keras.utils.set_random_seed(0)


def synthetic_file(folder):
    dates = pd.bdate_range("2019-01-01", periods=1200, name="Date")
    returns = 0.01 * (dates.day_of_week - 2) + np.random.normal(0, 0.005, len(dates))
    path = Path(folder, "prices.csv")
    pd.DataFrame({"Close": 100 * np.exp(np.cumsum(returns))}, dates).to_csv(path)
    return path


with tempfile.TemporaryDirectory() as folder:
    frame = tfmgpu.data.read_series(sys.argv[1] if sys.argv[1:] else synthetic_file(folder))
prices = frame[sys.argv[2] if sys.argv[2:] else "Close"].dropna()

# Prices drift out of the training range, so the model works on their changes. The split is by
# time, and the scale comes from the training part alone.
changes = np.diff(prices.to_numpy())
split = int(0.8 * len(changes))
scale = changes[:split].std()
windows = np.lib.stride_tricks.sliding_window_view(changes / scale, WINDOW + 1).astype("float32")
train, dev = windows[: split - WINDOW, :, None], windows[split - WINDOW :, :, None]

with tfmgpu.PeriodicAveragingStrategy(averaging_frequency=5).scope():
    model = keras.Sequential(
        [
            keras.Input((WINDOW, 1)),
            layers.Conv1D(16, 4, strides=2, activation="relu"),
            layers.LSTM(16),
            layers.Dense(1),
        ]
    )
    model.compile(keras.optimizers.Adam(0.01), "mse")

best_error, best_weights = np.inf, None
for epoch in range(1, EPOCHS + 1):
    # Each `fit` ends with an averaging, and the optimizer's state carries over to the next.
    model.fit(train[:, :-1], train[:, -1], batch_size=64, epochs=1, verbose=0)
    error = model.evaluate(dev[:, :-1], dev[:, -1], batch_size=256, verbose=0) * scale**2
    print(f"Epoch {epoch}: dev MSE {error:.4g}")
    if error < best_error:
        best_error, best_weights = error, model.get_weights()
model.set_weights(best_weights)

naive_error = np.mean(changes[split:] ** 2)
print(f"Best dev MSE {best_error:.4g}; repeating the last price gives {naive_error:.4g}.")
change = model.predict(windows[-1:, 1:, None], verbose=0).item() * scale
print(f"After {prices.iloc[-1]:.2f} on {prices.index[-1]}: {prices.iloc[-1] + change:.2f}")
