"""How much memory a plan may count on."""

import pytest

import tfmgpu
from tfmgpu.devices import memory

GIB = 2**30


def test_a_gpu_offers_its_limit_or_most_of_its_memory(machine):
    names = tfmgpu.configure_devices(gpus=[1, 2], memory_limit={2: "6GiB"})
    a100, v100 = memory.capacity_bytes(names).values()
    assert a100 == pytest.approx(38 * GIB, abs=GIB)
    assert v100 == 6 * GIB
