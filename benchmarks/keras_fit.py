"""`fit` of stock Keras models under tfmgpu's strategy and under TensorFlow's.

    python benchmarks/keras_fit.py            # about four minutes
    python benchmarks/keras_fit.py --rounds=3 --fits=20 --devices 2 --models mlp

Each device count runs in a process of its own, on logical CPU devices. The two strategies
take turns, and a ratio above 1 means that tfmgpu is faster.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

BATCH_SIZE = 64
# The input's shape, and the steps in one timed fit.
WORKLOADS = {"mlp": ((256,), 120), "cnn": ((24, 24, 3), 40), "lstm": ((24, 32), 25)}


def build(name):
    import keras
    from keras import layers

    body = {
        "mlp": lambda: [layers.Dense(512, "relu"), layers.Dense(512, "relu")],
        "cnn": lambda: [
            layers.Conv2D(16, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(32, 3, activation="relu"),
            layers.GlobalAveragePooling2D(),
        ],
        "lstm": lambda: [layers.LSTM(64)],
    }[name]()
    model = keras.Sequential([keras.Input(WORKLOADS[name][0]), *body, layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def data(name, steps):
    import numpy as np

    random, rows = np.random.default_rng(0), steps * BATCH_SIZE
    return random.random((rows, *WORKLOADS[name][0]), "float32"), random.integers(0, 10, rows)


def seconds_to_fit(model, x, y):
    start = time.perf_counter()
    model.fit(x, y, batch_size=BATCH_SIZE, verbose=0)
    return time.perf_counter() - start


def compare_speed(name, strategies, rounds):
    steps = WORKLOADS[name][1]
    x, y = data(name, steps)
    models, first = [], []
    for strategy in strategies:
        with strategy.scope():
            models.append(build(name))
        first.append(seconds_to_fit(models[-1], x[:BATCH_SIZE], y[:BATCH_SIZE]))
    times = [[], []]
    for turn in range(rounds):
        for side in (0, 1) if turn % 2 else (1, 0):
            times[side].append(seconds_to_fit(models[side], x, y))
    ratios = [theirs / ours for ours, theirs in zip(*times, strict=True)]
    ours, theirs = (1e3 * statistics.median(side) / steps for side in times)
    print(
        f"| {name} | {strategies[0].num_replicas_in_sync} | {ours:.1f} | {theirs:.1f} "
        f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
        f"| {first[0]:.1f} | {first[1]:.1f} |",
        flush=True,
    )


def resident_mib():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def repeat_fits(strategy, fits):
    with strategy.scope():
        model = build("mlp")
    call, traces = model.compute_metrics, []
    model.compute_metrics = lambda *args, **kwargs: traces.append(1) or call(*args, **kwargs)
    x, y = data("mlp", 2)
    model.test_on_batch(x, y)  # Builds the metrics, which is no trace of the train step.
    traces.clear()
    memory = []
    for _ in range(fits):
        seconds_to_fit(model, x, y)
        memory.append(resident_mib())
    print(
        f"\n{fits} fit calls on {len(strategy.devices)} devices: "
        f"{len(traces)} trace; resident memory {memory[fits // 10]:.0f} "
        f"MiB after call {fits // 10 + 1} and {memory[-1]:.0f} MiB after the last."
    )


def measure(options):
    import tensorflow as tf

    import tfmgpu

    devices = tfmgpu.configure_devices(cpu_devices=options.child)
    ours = tfmgpu.MirroredStrategy(devices)
    if not options.models:
        repeat_fits(ours, options.fits)
        return
    strategies = ours, tf.distribute.MirroredStrategy(devices)
    for name in options.models:
        compare_speed(name, strategies, options.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--devices", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--models", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--fits", type=int, default=200)
    parser.add_argument("--child", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        measure(options)
        return
    print("| Model | Devices | ms a step | TensorFlow's | Ratio | First fit, s | TensorFlow's |")
    print("|---" * 7 + "|", flush=True)
    command = [sys.executable, __file__, *sys.argv[1:]]
    for count in options.devices:
        subprocess.run([*command, f"--child={count}"], check=True)
    if options.fits:
        subprocess.run([*command, f"--child={options.devices[0]}", "--models"], check=True)


if __name__ == "__main__":
    main()
