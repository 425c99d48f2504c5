"""`LayerSplitStrategy` on two devices of one core each: 4 micro-batches against 1.

    python benchmarks/micro_batches.py        # under a minute; needs Linux and two idle cores

Logical CPU devices share their threads, so one stage could use the core of a stage that waits,
which a GPU cannot. Here each device gets a thread pool of its own, bound to one core. The two
settings take turns, and a ratio above 1 means that micro-batches are faster.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["TF_OVERRIDE_GLOBAL_THREADPOOL"] = "1"  # A pool for each device.

import keras
import tensorflow as tf

import tfmgpu
from tfmgpu.distribute import LayerSplitStrategy

DEVICES = ["CPU:0", "CPU:1"]


def processor_time():
    """Return the nanoseconds that each thread but the main one has run for."""
    threads = [t for t in Path("/proc/self/task").iterdir() if int(t.name) != os.getpid()]
    return {int(t.name): int((t / "schedstat").read_text().split()[0]) for t in threads}


def give_each_device_a_core():
    """Find each device's two threads by making it work, and bind them."""
    bound = set()
    for device, core in zip(DEVICES, sorted(os.sched_getaffinity(0)), strict=False):
        with tf.device(device):
            matrix = tf.ones([2000, 2000])
            before = processor_time()
            tf.matmul(matrix, matrix)
        after = processor_time()
        for thread in sorted(before, key=lambda thread: before[thread] - after[thread])[:2]:
            os.sched_setaffinity(thread, {core})
            bound.add(thread)
    if len(bound) != 4:
        raise SystemExit("The devices could not be given a core each.")


def build(micro_batches, width, depth):
    with LayerSplitStrategy(DEVICES, micro_batches=micro_batches).scope():
        stack = [keras.layers.Dense(width, "relu") for _ in range(depth)]
        model = keras.Sequential([keras.Input((width,)), *stack])
        model.compile(tfmgpu.optimizers.Adam(1e-5), "mse")
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rows", type=int, default=2048)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--shared_threads", action="store_true", help="bind nothing")
    flags = parser.parse_args()

    tfmgpu.configure_devices(gpus=[], cpu_devices=2)
    # A pool of one thread would be bypassed, so each has two, which take turns on their core.
    tf.config.threading.set_intra_op_parallelism_threads(1 if flags.shared_threads else 2)
    tf.config.threading.set_inter_op_parallelism_threads(2 if flags.shared_threads else 4)
    if not flags.shared_threads:
        give_each_device_a_core()

    x = tf.random.normal([flags.rows, flags.width], seed=0)
    models = {count: build(count, flags.width, flags.depth) for count in (1, 4)}
    seconds = {count: [] for count in models}
    for _ in range(flags.rounds + 1):  # The first round traces.
        for count, model in models.items():
            start = time.perf_counter()
            for _ in range(flags.steps):
                model.train_on_batch(x, x)
            seconds[count].append((time.perf_counter() - start) / flags.steps)

    for count, times in seconds.items():
        print(f"micro_batches={count}: {flags.rows / statistics.median(times[1:]):,.0f} rows/s")
    ratios = [one / four for one, four in zip(seconds[1], seconds[4], strict=True)][1:]
    print(f"ratio {statistics.median(ratios):.2f} (rounds: {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
