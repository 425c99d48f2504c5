"""The simulator shows what the other tests rely on it for."""

import numpy as np
import pytest
import tensorflow as tf

from tests.gpu import simulator
from tests.gpu.harness import on_gpus


@on_gpus(2)
@pytest.mark.parametrize("jit_compile", [False, True])
def test_kernels_and_copies_are_counted(jit_compile):
    x = np.ones((8, 8), "f")
    with simulator.counting() as counts, tf.device("GPU:1"):
        y = tf.function(lambda x: tf.tanh(x @ x), jit_compile=jit_compile)(tf.identity(x))
        y.numpy()
    assert y.device.endswith("GPU:1")
    assert counts.launches >= 1
    assert counts.bytes_to_gpu >= x.nbytes and counts.bytes_to_host == x.nbytes
