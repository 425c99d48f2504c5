"""What `doctor` says of the made-up GPUs, which TensorFlow numbers H100, A100, V100, GTX 1080."""

import os
from types import SimpleNamespace

import pynvml

from tfmgpu import configure_devices
from tfmgpu.diagnose.gpu_faults import gpu_faults


def test_a_display_unequal_gpus_and_missing_links(machine):
    display, unequal, links = gpu_faults(configure_devices([0, 1, 3]))
    assert "GPU 3 (GTX 1080) drives a display" in display
    assert "unequal (0: H100, 80.0 GiB; 1: A100, 40.0 GiB; 3: GTX 1080" in unequal
    assert "between GPUs 0 and 3, 1 and 3, so" in links


def test_one_good_gpu_has_no_fault_until_another_process_fills_it(machine, monkeypatch):
    devices = configure_devices([0])
    assert not list(gpu_faults(devices))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda _: SimpleNamespace(free=2**30))
    (fault,) = gpu_faults(devices)
    assert "GPU 0 has 79.0 GiB of its 80.0 GiB in use" in fault
    own = [SimpleNamespace(pid=os.getpid(), usedGpuMemory=78 * 2**30)]
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: own)
    assert not list(gpu_faults(devices))


def test_a_tensorflow_that_cannot_load_cuda(make_machine):
    make_machine(tensorflow_sees=[])
    (fault,) = gpu_faults(["/device:CPU:0"])
    assert "TensorFlow sees no GPU" in fault
