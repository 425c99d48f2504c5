"""What a process on simulated GPUs can learn from them, and change about them."""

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
        zeroed_read_bytes: A read from a GPU of up to this size gives zeros, or if it is a single
            byte, true. A larger one gives whatever was last copied there.
    """

    _fields_ = [
        ("counts", Counts),
        ("bytes_allocated", ctypes.c_int64 * _MAX_GPUS),
        ("has_context", ctypes.c_bool * _MAX_GPUS),
        ("zeroed_read_bytes", ctypes.c_int64),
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


@contextlib.contextmanager
def shapes_on_host():
    """Let graphs run whose shapes are unknown, and which are first called in this block.

    TensorFlow's gradients of sums and means then compute a shape in a GPU kernel, and read it back.
    """
    import tensorflow as tf

    tf.config.optimizer.set_experimental_options({"pin_to_host_optimization": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"pin_to_host_optimization": False})


@contextlib.contextmanager
def reading_zeros():
    """Make every read from a GPU give zeros, for code that would be upset by leftovers."""
    before, state().zeroed_read_bytes = state().zeroed_read_bytes, 2**62
    try:
        yield
    finally:
        state().zeroed_read_bytes = before
