"""Ways around the values that no simulated kernel computes."""

import contextlib
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.values import DistributedVariable
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from tfmgpu.distribute import consistency
from tfmgpu.tasks.text import translation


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
def results_as_zeros():
    """Make variables on GPUs, their checksums and the ids that a search finds read as zeros.

    They hold leftovers, which tfmgpu would rightly refuse as not finite, unequal or unknown.
    """
    beam_search = translation.beam_search

    def search(*arguments, **options):
        ids, scores = beam_search(*arguments, **options)
        with tf.device("CPU:0"):
            return tf.clip_by_value(ids, 0, 0), scores

    def zeroed(read):
        def replacement(variable):
            value = read(variable)
            return np.zeros_like(value)[()] if "GPU" in variable.device else value

        return replacement

    with (
        mock.patch.object(BaseResourceVariable, "numpy", zeroed(BaseResourceVariable.numpy)),
        mock.patch.object(DistributedVariable, "numpy", zeroed(DistributedVariable.numpy)),
        mock.patch.object(consistency, "checksum", zeroed(consistency.checksum)),
        mock.patch.object(translation, "beam_search", search),
    ):
        yield
