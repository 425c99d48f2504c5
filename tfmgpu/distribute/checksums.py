"""Finding out whether the copies of a variable, which should be equal, still are.

Checksums are exact, but copies may differ in their last bits with no fault: a GPU adds an
embedding's repeated rows in no fixed order, and unlike processors round differently. So where
checksums differ the values are compared, and a difference that small is simply removed.
"""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
import tensorflow as tf

_ROUNDING = 1e-4  # Of a variable's norm.
ADVICE = (
    "A faulty link between the devices does that, as does code that changes one copy alone. "
    "Check the links with NVIDIA's nccl-tests, turn off IOMMU and ACS, or set NCCL_P2P_DISABLE=1."
)


def checksum(copy: tf.Variable) -> int:
    """Return the sum of a variable's bits, worked out on its own device."""
    with tf.device(copy.device):
        words = tf.bitcast(copy, tf.uint32 if copy.dtype.size >= 4 else tf.uint8)
        return int(tf.reduce_sum(tf.cast(words, tf.int64)))


def reconcile(copies: Sequence[tf.Variable], reference: tf.Tensor) -> bool:
    """Give the copies the reference's value if only rounding parts them. Return whether it did."""
    if not all(_within_rounding(copy.numpy(), reference.numpy()) for copy in copies):
        return False
    for copy in copies:
        copy.assign(reference)
    return True


def _within_rounding(one: np.ndarray, other: np.ndarray) -> bool:
    finite = np.isfinite(other)
    if (np.isfinite(one) != finite).any():
        return False
    tolerance = max(_ROUNDING, 2 * float(ml_dtypes.finfo(one.dtype).eps))
    one, other = one[finite].astype(np.float64), other[finite].astype(np.float64)
    return bool(np.linalg.norm(one - other) <= tolerance * np.linalg.norm(other))
