"""What each contestant's process shares: its job, and rounds timed on request."""

import itertools
import json
import sys
import time

import numpy as np


class Job:
    """The settings that compare.py passes as one JSON argument."""

    def __init__(self):
        vars(self).update(json.loads(sys.argv[1]))

    def bucketed_batches(self):
        """Go round the peers' batches: source, decoder inputs and targets."""
        with np.load(self.buckets) as archive:
            arrays = [archive[name] for name in archive.files]
        return itertools.cycle(zip(arrays[::3], arrays[1::3], arrays[2::3], strict=True))

    def serve(self, step):
        """For each count on standard input, print the target tokens a second of so many steps."""
        for count in sys.stdin:
            started = time.perf_counter()
            tokens = sum(step() for _ in range(int(count)))
            print(tokens / (time.perf_counter() - started), flush=True)
