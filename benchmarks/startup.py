"""Seconds to the end of the first step of `transformer_bench`: tfmgpu beside stock Keras.

    python benchmarks/startup.py train.en.gz train.de.gz

Each try is a new process, whose clock starts once TensorFlow is imported. The global batch is the
same on any number of logical devices, so that only the cost of starting grows.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from compare import prepare, start_candidate
from rounds import spread


def first_step(name, job):
    with start_candidate(name, job) as started:
        return started.first_step


def main(corpus, devices, rounds):
    print("| Devices | tfmgpu | Stock Keras | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        whole = prepare(corpus, Path(folder), steps=1)
        for count in devices:
            job = whole | {"devices": count, "batch_size": whole["batch_size"] // count}
            tries = [[first_step(n, job) for n in ("ours", "keras_peer")] for _ in range(rounds)]
            ours, stock = np.transpose(tries)
            cells = count, spread(ours, ".1f"), spread(stock, ".1f"), spread(ours / stock)
            print("", *cells, "", sep=" | ", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpus", nargs=2, help="a source and a target file")
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--rounds", type=int, default=3)
    main(**vars(parser.parse_args()))
