"""A fixed sample of a split that is too large to score at every evaluation."""

import numpy as np

from tfmgpu.data.shuffle import mix


def fixed_sample(examples: int, size: int | None) -> np.ndarray:
    """Return the numbers of at most `size` examples, in order and the same on every machine.

    One is drawn from each of `size` equal stretches, which keeps the share of each class and of
    each period. Every nth would see only one hour of an hourly series, if n were 24.
    """
    if size is None or examples <= size:
        return np.arange(examples)
    bounds = np.arange(size + 1) * examples // size
    return bounds[:-1] + (mix(np.arange(size)) >> np.uint64(1)).astype(np.int64) % np.diff(bounds)
