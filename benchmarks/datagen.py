"""Show how data generation scales, on a corpus and on one ten times its size.

    python benchmarks/datagen.py corpus.en corpus.it

Each run is a fresh process. The figures "after imports" leave out what loading TensorFlow
costs, which would flatter the ratios.
"""

import argparse
import json
import random
import resource
import statistics
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tfmgpu
from tfmgpu.data import read_parallel

SCALE = 10
MAX_TIME_RATIO, MAX_MEMORY_RATIO = 12, 1.5


def write_corpus(source: str, target: str, copies: int, stem: Path) -> list[str]:
    """Write the corpus, then copies whose sentences each have another order and a new word."""
    chance = random.Random(0)
    paths = [stem.with_suffix(".source"), stem.with_suffix(".target")]
    with (
        paths[0].open("w", encoding="utf-8") as sources,
        paths[1].open("w", encoding="utf-8") as targets,
    ):
        for copy in range(copies):
            for pair in read_parallel(source, target):
                for text, file in zip(pair, (sources, targets), strict=True):
                    print(vary(text, chance) if copy and text else text, file=file)
    return [str(path) for path in paths]


def vary(text: str, chance: random.Random) -> str:
    words = text.split()
    words[chance.randrange(len(words))] += "".join(chance.choices(string.ascii_lowercase, k=2))
    cut = chance.randrange(len(words))
    return " ".join(words[cut:] + words[:cut])


def generate(paths: list[str], vocab_size: int) -> dict[str, float]:
    """Generate the data in this process, and say what it took."""
    start = time.perf_counter()
    problem = tfmgpu.registry.problem("translate").configure(train=paths, vocab_size=vocab_size)
    loaded, baseline = time.perf_counter(), peak_mib()
    with tempfile.TemporaryDirectory() as data_dir:
        summary = problem.generate_data(data_dir)
        end = time.perf_counter()
    return {
        "training pairs": summary["splits"]["train"]["examples"],
        "seconds": end - start,
        "seconds after imports": end - loaded,
        "peak MiB": peak_mib(),
        "peak MiB after imports": peak_mib() - baseline,
    }


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_fresh_process(paths: list[str], vocab_size: int) -> dict[str, float]:
    command = [sys.executable, __file__, *paths, f"--vocab_size={vocab_size}", "--once"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("target")
    parser.add_argument("--vocab_size", type=int, default=16384)
    parser.add_argument("--rounds", type=int, default=2, help="alternating runs of each size")
    parser.add_argument("--once", action="store_true", help="measure only this corpus, as JSON")
    flags = parser.parse_args()
    if flags.once:
        print(json.dumps(generate([flags.source, flags.target], flags.vocab_size)))
        return
    with tempfile.TemporaryDirectory() as folder:
        corpora = [
            write_corpus(flags.source, flags.target, copies, Path(folder, f"times{copies}"))
            for copies in (1, SCALE)
        ]
        rounds = [
            [in_fresh_process(paths, flags.vocab_size) for paths in corpora]
            for _ in range(flags.rounds)
        ]
    print(f"{'':24}{'1x':>12}{f'{SCALE}x':>12}{'ratio':>8}")
    ratios = {}
    for key in rounds[0][0]:
        small, large = (statistics.median(runs[n][key] for runs in rounds) for n in range(2))
        ratios[key] = large / small if small else float("nan")
        print(f"{key:24}{small:12,.1f}{large:12,.1f}{ratios[key]:8.2f}")
    met = ratios["seconds"] <= MAX_TIME_RATIO and ratios["peak MiB"] <= MAX_MEMORY_RATIO
    print(
        f"Target of at most {MAX_TIME_RATIO}x the time and {MAX_MEMORY_RATIO}x the memory: "
        f"{'met' if met else 'missed'}."
    )
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
