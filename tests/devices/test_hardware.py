"""The description of the machine, the choice of precision, and why a GPU is missing."""

import importlib.util
import json
import re

import pynvml
import pytest
import tensorflow as tf

from tfmgpu import Error, configure_devices
from tfmgpu.devices import (
    best_precision,
    configure_from_flags,
    describe_hardware,
    hardware,
    tensorflow_private,
    training_devices,
)


def column(key):
    return [gpu[key] for gpu in describe_hardware()["gpus"]]


def test_gpus_are_listed_in_cudas_order_with_nvmls_facts(machine):
    description = describe_hardware()
    assert json.loads(json.dumps(description)) == description
    assert column("index") == [0, 1, 2, 3]
    assert column("name") == ["H100", "A100", "V100", "GTX 1080"]
    assert column("nvidia_smi_index") == [2, 3, 1, 0]
    assert column("memory_total") == [gib * 2**30 for gib in (80, 40, 16, 8)]
    assert column("memory_free") == [gib * 2**30 for gib in (79, 39, 15, 7)]
    assert column("compute_capability") == ["9.0", "8.0", "7.0", "6.1"]
    assert column("display") == [False, False, False, True]
    assert (description["driver"], description["driver_cuda"]) == ("570.1", "12.8")
    display, order = description["notices"]
    assert display.startswith("GPU 3 (GTX 1080) drives a display") and "nvidia-smi" in order


def test_without_nvml_the_watchdog_gives_the_display_away(make_machine):
    make_machine(nvml_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    assert column("display") == [False, False, False, True]
    assert column("memory_free") == [None] * 4


def test_a_question_that_nvml_refuses_costs_only_that_answer(machine, monkeypatch):
    def refuse(handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", refuse)
    assert column("memory_free") == [None] * 4
    assert column("nvidia_smi_index") == [2, 3, 1, 0]


def test_a_gpu_that_tensorflow_ignores_is_named(make_machine):
    make_machine(tensorflow_sees=[0, 1, 2])
    assert column("index") == [0, 1, 2, None]
    assert "ignores the GTX 1080" in describe_hardware()["notices"][0]


@pytest.mark.parametrize(
    ("cudnn", "named"), [((9, 10), []), (None, []), ((9, 11), ["V100", "GTX 1080"])]
)
def test_a_cudnn_without_code_for_a_gpu_is_named(machine, caplog, cudnn, named):
    def advised(notices):
        return re.findall(r"\((.*)\) has compute capability.*cudnn-cu12.*<9.11", "\n".join(notices))

    machine.cudnn = cudnn
    assert advised(describe_hardware()["notices"]) == named
    training_devices(2)
    assert not advised(caplog.messages)
    training_devices()
    training_devices()
    assert advised(caplog.messages) == named


def test_a_machine_without_a_driver(cpu_machine, caplog):
    description = describe_hardware()
    assert (description["gpus"], description["driver"]) == ([], None)
    assert description["cpu"]["cores"] >= 1 and description["tensorflow"] == tf.__version__
    training_devices()
    assert not caplog.text


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"order": []}, "--gpus all"),
        ({"cuda_error": 803}, "do not match"),
        ({"cuda_error": 999}, "error 999"),
        ({"cuda_version": None}, "libcuda.so.1"),
        ({"cuda_version": 11040}, "supports CUDA 11.4"),
        ({"nvml_error": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, "do not match"),
        ({"nvml_error": pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "order": []}, "not loaded"),
    ],
)
def test_a_driver_without_gpus_is_explained_once(make_machine, caplog, fault, cause):
    make_machine(tensorflow_sees=[], **fault)
    assert training_devices() == configure_from_flags() == ["/device:CPU:0"]
    assert caplog.text.count(cause) == 1
    assert cause in describe_hardware()["notices"][0]
    with pytest.raises(Error, match=cause):
        configure_from_flags(worker_gpu=1)


@pytest.mark.parametrize(
    ("built", "installed", "cause"),
    [(False, True, "no GPU support"), (True, None, "not installed"), (True, True, "failed to")],
)
def test_a_faulty_installation_is_explained(make_machine, monkeypatch, built, installed, cause):
    make_machine(tensorflow_sees=[])
    monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: built)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: installed)
    assert cause in describe_hardware()["notices"][0]


def test_cuda_visible_devices_is_named_when_it_hides_everything(make_machine, monkeypatch, caplog):
    make_machine(order=[])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    training_devices()
    assert "CUDA_VISIBLE_DEVICES='' hides them all" in caplog.text


def test_whoever_chose_the_cpu_is_not_told_why(make_machine, caplog):
    make_machine(tensorflow_sees=[])
    configure_devices(cpu_devices=2)
    training_devices()
    assert not caplog.text


@pytest.mark.parametrize(
    ("gpus", "precision"),
    [([0, 1], "bfloat16"), ([2], "float16"), ([1, 2], "float16"), ([0, 3], "float32")],
)
def test_precision_suits_the_oldest_chosen_gpu(machine, gpus, precision):
    assert best_precision(configure_devices(gpus)) == precision


@pytest.mark.parametrize(
    ("flags", "onednn", "precision"),
    [
        ("avx2 avx512_bf16", True, "bfloat16"),
        ("amx_bf16 avx2", True, "bfloat16"),
        ("avx512_bf16", False, "float32"),
        ("avx2 avx512f", True, "float32"),
    ],
)
def test_precision_on_a_cpu(cpu_machine, monkeypatch, tmp_path, flags, onednn, precision):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nflags\t\t: {flags}\n")
    monkeypatch.setattr(hardware, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(tensorflow_private, "uses_onednn", lambda: onednn)
    assert best_precision(["/device:CPU:0"]) == precision


def test_tensorflow_still_has_the_private_names_that_we_use():
    tf.zeros(1)
    assert tensorflow_private.has_started()
    assert tf.config.list_physical_devices("CPU")[0] in (
        tensorflow_private._context()._virtual_device_map
    )
    assert tensorflow_private.uses_onednn() in (True, False)
