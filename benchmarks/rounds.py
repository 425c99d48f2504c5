"""Timing candidates in turns, so that the machine's drift falls on all alike."""

import statistics
import time

import numpy as np


def take_turns(candidates, rounds):
    """Return each function's results over so many rounds, after one that warms it up."""
    results = [{name: run() for name, run in candidates.items()} for _ in range(rounds + 1)]
    return {name: np.array([one[name] for one in results[1:]]) for name in candidates}


def rate(count, function):
    """Return a candidate that gives `count` over the seconds of `function`."""

    def run():
        start = time.perf_counter()
        function()
        return count / (time.perf_counter() - start)

    return run


def spread(values, style=".2f"):
    """Return the median, with the range."""
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:{style}} ({low:{style}} to {high:{style}})"


def print_speeds(title, speeds):
    """Print all speeds, and the first candidate's over each other one's, round by round."""
    ours = next(iter(speeds))
    print(f"| {title} | Speed | {ours} over it |\n|---|---|---|")
    for name, values in speeds.items():
        ratio = spread(speeds[ours] / values) if name != ours else ""
        print(f"| {name} | {spread(values, ',.0f')} | {ratio} |", flush=True)
