"""What each candidate's process shares: its job, and rounds timed on request."""

import itertools
import json
import sys
import time

import numpy as np


class Job:
    """The settings that a benchmark passes as one JSON argument."""

    def __init__(self):
        vars(self).update(json.loads(sys.argv[1]))
        self.began = time.perf_counter()

    def bucketed_batches(self):
        """Go round the peers' batches: source, decoder inputs and targets."""
        with np.load(self.buckets) as archive:
            arrays = [archive[name] for name in archive.files]
        return itertools.cycle(zip(arrays[::3], arrays[1::3], arrays[2::3], strict=True))

    def serve(self, step):
        """Print the seconds to the end of a first step; then the tokens a second on request.

        A request is a number of steps, on standard input.
        """
        step()
        print("answer", time.perf_counter() - self.began, flush=True)
        for count in sys.stdin:
            started = time.perf_counter()
            tokens = sum(step() for _ in range(int(count)))
            print("answer", tokens / (time.perf_counter() - started), flush=True)
