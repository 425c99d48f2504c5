"""Device settings on real GPUs, each in a process of its own. Run them on idle GPUs."""

import subprocess
import sys
import textwrap

import pytest
import tensorflow as tf

from tfmgpu.devices import describe_hardware

GPUS = tf.config.list_physical_devices("GPU")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a GPU")]
needs_two = pytest.mark.skipif(len(GPUS) < 2, reason="needs two GPUs")

PRELUDE = """
import ctypes
import tensorflow as tf
from tfmgpu.devices import configure_devices, describe_hardware, training_devices

def has_context(index):
    cuda, flags, active = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint(), ctypes.c_int()
    assert not cuda.cuDevicePrimaryCtxGetState(index, ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)

def free_gib():
    return [gpu["memory_free"] / 2**30 for gpu in describe_hardware()["gpus"]]

def allocate(name, gib):
    with tf.device(name):
        return tf.raw_ops.Empty(shape=[int(gib * 1024), 2**18], dtype=tf.float32)

def taken_gib(index):
    return at_first[index] - free_gib()[index]

at_first = free_gib()
"""


def run(program):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


def test_the_inventory_agrees_with_tensorflow():
    listed = [gpu for gpu in describe_hardware()["gpus"] if gpu["index"] is not None]
    for ours, device in zip(listed, GPUS, strict=True):
        theirs = tf.config.experimental.get_device_details(device)
        assert ours["name"] == theirs["device_name"]
        assert ours["compute_capability"] == "{}.{}".format(*theirs["compute_capability"])


def test_describing_configuring_and_using_the_cpu_touch_no_gpu():
    run("""
        allocate(configure_devices(cpu_devices=2)[1], 0.1)
        assert not any(map(has_context, range(len(at_first))))
    """)


@needs_two
def test_a_gpu_that_was_not_chosen_is_never_touched():
    run("""
        with tf.device(configure_devices([1])[0]):
            tf.function(lambda x: x @ x, jit_compile=True)(tf.ones((64, 64))).numpy()
        assert has_context(1) and not has_context(0)
    """)


def test_memory_grows_up_to_its_limit_and_no_further():
    run("""
        name, = configure_devices([0], memory_limit="3GiB")
        allocate(name, 0.01)
        assert taken_gib(0) < 2
        allocate(name, 2.5)
        assert taken_gib(0) > 2.5
        try:
            allocate(name, 3.1)
        except tf.errors.ResourceExhaustedError:
            pass
        else:
            raise AssertionError("The limit did not hold.")
    """)


@needs_two
def test_one_gpu_reserves_while_another_grows():
    run("""
        configure_devices([0, 1], memory_growth={1: False}, memory_limit="3GiB")
        for name in training_devices():
            allocate(name, 0.01)
        assert taken_gib(0) < 2 and taken_gib(1) > 2.7
    """)
