"""Ways around the values that no simulated kernel computes."""

import contextlib
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from tfmgpu.distribute import checksums


@contextlib.contextmanager
def shapes_on_host():
    """Let graphs run whose shapes are unknown, and which are first called in this block.

    TensorFlow's gradients of sums and means then compute a shape in a GPU kernel, and read it back.
    """
    tf.config.optimizer.set_experimental_options({"pin_to_host_optimization": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"pin_to_host_optimization": False})


@contextlib.contextmanager
def weights_as_zeros():
    """Make the variables on GPUs read as zeros, and so their checksums too.

    They hold leftovers, which tfmgpu would rightly refuse as not finite or as unequal.
    """

    def zeroed(read):
        def replacement(variable):
            value = read(variable)
            return np.zeros_like(value)[()] if "GPU" in variable.device else value

        return replacement

    with (
        mock.patch.object(BaseResourceVariable, "numpy", zeroed(BaseResourceVariable.numpy)),
        mock.patch.object(checksums, "checksum", zeroed(checksums.checksum)),
    ):
        yield
