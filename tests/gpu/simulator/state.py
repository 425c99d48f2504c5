"""What a process on simulated GPUs can learn from them."""

import contextlib
import ctypes
import types

_MAX_GPUS = 16


class Counts(ctypes.Structure):
    """What the host has asked of all GPUs together."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            "launches",
            "modules",  # Compiled programs that were loaded.
            "syncs",  # Calls that block until a GPU is done.
            "copies_to_gpu",
            "bytes_to_gpu",
            "copies_to_host",
            "bytes_to_host",
            "peer_copies",
            "peer_bytes",
            "collectives",  # NCCL calls: one for each GPU that takes part.
            "collective_bytes",
            "rnn_calls",  # cuDNN's forward passes.
            "rnn_calls_in_float16",
        )
    ]


class State(ctypes.Structure):
    """The simulator's own memory.

    Attributes:
        bytes_allocated: By GPU: what has been taken from the driver.
        has_context: By GPU: whether it has been touched.
    """

    _fields_ = [
        ("counts", Counts),
        ("bytes_allocated", ctypes.c_int64 * _MAX_GPUS),
        ("has_context", ctypes.c_bool * _MAX_GPUS),
    ]


def state():
    """Return the live state."""
    return State.in_dll(ctypes.CDLL("libcuda.so.1"), "simulator_state")


@contextlib.contextmanager
def counting():
    """Yield an object that, after the block, has the block's `Counts` as attributes."""
    counted, before = types.SimpleNamespace(), Counts.from_buffer_copy(state().counts)
    yield counted
    for name, _ in Counts._fields_:
        setattr(counted, name, getattr(state().counts, name) - getattr(before, name))
