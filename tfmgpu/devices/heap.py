"""Keeps the C allocator from handing each step's memory back to the system."""

import ctypes
import os
import platform

_TOP_PAD, _MMAP_MAX, _ARENA_MAX = -2, -4, -8  # From glibc's malloc.h.


def keep_heap() -> None:
    """Make glibc reuse freed memory, unless the user has tuned it through the environment.

    By default every large tensor on a CPU is mapped afresh, and its page faults take a fifth
    of a step. Only the main arena can hold blocks past 64 MiB, so threads must share it; that
    works best before TensorFlow has started any. The heap keeps a pad, since tf.data resets
    the threshold for trimming it.
    """
    tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        for setting, value in ((_TOP_PAD, 2**30), (_MMAP_MAX, 0), (_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(setting, value)
