"""Training speed of `transformer_bench` on the CPU: tfmgpu beside stock Keras and PyTorch.

    python benchmarks/translation/compare.py train.en.gz train.de.gz

Each contestant stays in a process of its own, and they take turns, so that the machine's drift
falls on all alike. Ratios are taken within a round.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tfmgpu
from tfmgpu.devices import best_precision

OURS, OURS_ON_TWO = "tfmgpu", "tfmgpu, 2 devices"
# tfmgpu tells glibc to keep its heap, so the peers get the same.
KEEP_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1"}


def prepare(corpus, folder, steps):
    """Generate the data, and save batches for the peers that span an epoch's lengths."""
    problem = tfmgpu.registry.problem("translate").configure(train=corpus, vocab_size=8000)
    problem.generate_data(folder)
    hparams = tfmgpu.registry.hparams("transformer_bench").parse("pack_sequences=false")
    batches = problem.dataset("train", folder, hparams)
    batches = batches.take(math.ceil(problem.steps_per_epoch(folder, hparams)))
    epoch = [(x["inputs"], x["decoder_inputs"], y) for x, y, _ in batches.as_numpy_iterator()]
    epoch.sort(key=lambda batch: batch[2].shape[1])
    chosen = [epoch[int((n + 0.5) * len(epoch) / steps)] for n in range(steps)]
    np.savez(folder / "buckets.npz", *(array for batch in chosen for array in batch))
    real = [np.concatenate([batch[side].ravel() for batch in chosen]) > 0 for side in (0, 2)]
    print(f"Peers' padding: source {1 - real[0].mean():.1%}, target {1 - real[1].mean():.1%}")
    return {
        "data_dir": str(folder),
        "buckets": str(folder / "buckets.npz"),
        "vocab_size": problem.spec(folder).target_vocab_size,
        "precision": best_precision(["CPU:0"]),
    }


@contextlib.contextmanager
def contestant(python, script, job, environment):
    """Start a process, and yield a function that times so many steps in it."""
    command = [python, str(Path(__file__).with_name(script)), json.dumps(job)]
    quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | quiet | environment, **pipes) as process:

        def speed(steps):
            print(steps, file=process.stdin, flush=True)
            return float(process.stdout.readline() or sys.exit(f"{script} has failed."))

        yield speed


def spread(values, style):
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:{style}} ({low:{style}} to {high:{style}})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpus", nargs=2, help="a source and a target file")
    parser.add_argument("--torch_python", default=sys.executable, help="a Python with PyTorch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=6, help="steps in a round")
    parser.add_argument("--skip", nargs="+", default=[], help="contestants to leave out, by name")
    flags = parser.parse_args()
    entries = {
        OURS: (sys.executable, "ours.py", {"devices": 1}, {}),
        "PyTorch": (flags.torch_python, "torch_peer.py", {}, KEEP_HEAP),
        OURS_ON_TWO: (sys.executable, "ours.py", {"devices": 2}, {}),
        "Keras": (sys.executable, "keras_peer.py", {"xla": False}, KEEP_HEAP),
        "Keras with XLA": (sys.executable, "keras_peer.py", {"xla": True}, KEEP_HEAP),
    }
    entries = {name: entry for name, entry in entries.items() if name not in flags.skip}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        job = prepare(flags.corpus, Path(folder), flags.steps)
        timers = {
            name: stack.enter_context(contestant(python, script, job | own, environment))
            for name, (python, script, own, environment) in entries.items()
        }
        # The first round compiles every shape, and is not counted.
        rounds = [{n: t(flags.steps) for n, t in timers.items()} for _ in range(flags.rounds + 1)]
    speeds = {name: np.array([one[name] for one in rounds[1:]]) for name in entries}
    print(f"Target tokens a second in {job['precision']}, median (range) of {flags.rounds} rounds")
    for name, values in speeds.items():
        print(f"  {name:20}{spread(values, ',.0f')}")
    for name in speeds:
        if name not in (OURS, OURS_ON_TWO):
            print(f"tfmgpu / {name}: {spread(speeds[OURS] / speeds[name], '.2f')}")
    if OURS_ON_TWO in speeds:
        print(f"2 devices / 1: {spread(speeds[OURS_ON_TWO] / speeds[OURS], '.2f')}")


if __name__ == "__main__":
    main()
