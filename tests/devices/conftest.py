"""A machine with made-up GPUs: TensorFlow's real context on top of a fake driver."""

import uuid
from dataclasses import dataclass
from types import SimpleNamespace

import pynvml
import pytest
from tensorflow.python.eager import context
from tensorflow.python.framework import config

from tfmgpu.devices import inventory, notices, settings, tensorflow_private

GIB = 2**30


@dataclass
class Card:
    name: str
    gib: int
    capability: tuple
    display: bool = False

    @property
    def uuid(self):
        return uuid.uuid5(uuid.NAMESPACE_OID, self.name)


# In NVML's order, which is by place on the bus.
CARDS = [
    Card("GTX 1080", 8, (6, 1), display=True),
    Card("V100", 16, (7, 0)),
    Card("H100", 80, (9, 0)),
    Card("A100", 40, (8, 0)),
]
FASTEST_FIRST = (2, 3, 1, 0)


class FakeCuda:
    """The calls of libcuda that need no context, so any other call fails the test."""

    def __init__(self, cards, version, error):
        self.cards, self.version, self.error = cards, version, error

    @staticmethod
    def _answer(pointer, value):
        pointer.contents.value = value
        return 0

    def cuInit(self, flags):
        return self.error or (0 if self.cards else 100)

    def cuDriverGetVersion(self, out):
        return self._answer(out, self.version)

    def cuDeviceGetCount(self, out):
        return self._answer(out, len(self.cards))

    def cuDeviceGet(self, out, index):
        return self._answer(out, index)

    def cuDeviceTotalMem_v2(self, out, device):
        return self._answer(out, self.cards[device].gib * GIB)

    def cuDeviceGetAttribute(self, out, attribute, device):
        card = self.cards[device]
        values = {17: card.display, 75: card.capability[0], 76: card.capability[1]}
        return self._answer(out, values[attribute])

    def cuDeviceCanAccessPeer(self, out, device, peer):
        return self._answer(out, all(self.cards[d].capability[0] >= 8 for d in (device, peer)))

    def cuDeviceGetName(self, buffer, length, device):
        buffer.value = self.cards[device].name.encode()
        return 0

    def cuDeviceGetUuid_v2(self, buffer, device):
        buffer.raw = self.cards[device].uuid.bytes
        return 0


class Machine:
    def __init__(self, monkeypatch, order, tensorflow_sees, cuda_version, cuda_error, nvml_error):
        self._patch = monkeypatch.setattr
        self._fake_driver([CARDS[i] for i in order], cuda_version, cuda_error, nvml_error)
        self._fake_tensorflow(range(len(order)) if tensorflow_sees is None else tensorflow_sees)
        self._patch(settings, "process", settings._Process())
        self.cudnn = (9, 10)
        self._patch(notices, "cudnn_version", lambda: self.cudnn)
        self.reserved = []
        self._patch(settings, "_allocate_and_free", lambda *call: self.reserved.append(call))
        for variable in ("TF_FORCE_GPU_ALLOW_GROWTH", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.setenv(variable, "")  # So that it is put back afterwards.
            monkeypatch.delenv(variable)

    def _fake_driver(self, cards, cuda_version, cuda_error, nvml_error):
        def load_cuda():
            if cuda_version is None:
                raise OSError("no libcuda.so.1")
            return FakeCuda(cards, cuda_version, cuda_error)

        def start_nvml():
            if nvml_error:
                raise pynvml.NVMLError(nvml_error)

        self._patch(inventory, "_load_cuda", load_cuda)
        for name, function in {
            "nvmlInit": start_nvml,
            "nvmlShutdown": lambda: None,
            "nvmlSystemGetDriverVersion": lambda: "570.1",
            "nvmlDeviceGetHandleByUUID": {f"GPU-{card.uuid}": card for card in CARDS}.get,
            "nvmlDeviceGetIndex": CARDS.index,
            "nvmlDeviceGetDisplayActive": lambda card: int(card.display),
            "nvmlDeviceGetMemoryInfo": lambda card: SimpleNamespace(free=(card.gib - 1) * GIB),
        }.items():
            self._patch(pynvml, name, function)

    def _fake_tensorflow(self, numbers):
        names = [b"/physical_device:CPU:0", *(b"/physical_device:GPU:%d" % n for n in numbers)]
        self.context = context.Context()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(context.pywrap_tfe, "TF_ListPhysicalDevices", lambda: names)
            self.context.list_physical_devices()
        # Only tf.config is redirected: other tests' tensors may be freed at any moment.
        self._patch(config, "context", SimpleNamespace(context=lambda: self.context))
        self._patch(tensorflow_private, "_context", lambda: self.context)

    def start(self):
        self._patch(self.context, "_context_handle", object())

    @property
    def options(self):
        """The GPU options that TensorFlow's runtime would be started with."""
        return self.context.config.gpu_options

    @property
    def counts(self):
        return dict(self.context.config.device_count)

    @property
    def limits(self):
        return [list(gpu.memory_limit_mb) for gpu in self.options.experimental.virtual_devices]


@pytest.fixture
def make_machine(monkeypatch):
    """By default CUDA sees an H100, an A100, a V100 and a GTX 1080 that drives a display."""

    def make(
        order=FASTEST_FIRST, tensorflow_sees=None, cuda_version=12080, cuda_error=0, nvml_error=0
    ):
        return Machine(monkeypatch, order, tensorflow_sees, cuda_version, cuda_error, nvml_error)

    return make


@pytest.fixture
def machine(make_machine):
    return make_machine()


@pytest.fixture
def cpu_machine(make_machine):
    return make_machine((), cuda_version=None, nvml_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
