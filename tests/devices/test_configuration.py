"""`configure_devices`, judged by the configuration that TensorFlow's context produces."""

import os
import subprocess
import sys

import pytest
import tensorflow as tf

from tfmgpu import Error, configure_devices
from tfmgpu.devices import settings, training_devices


def forced_growth():
    return os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH")


def test_by_default_every_gpu_is_used_and_grows(machine):
    assert configure_devices() == [f"/device:GPU:{i}" for i in range(4)]
    assert machine.options.visible_device_list == "0,1,2,3"
    assert machine.options.allow_growth
    assert forced_growth() is None


@pytest.mark.parametrize("gpus", [[0, 2], (2, 0), "0,2", " 0, 2 ", "[0,2]", range(0, 3, 2)])
def test_only_the_chosen_gpus_reach_the_runtime(machine, gpus):
    assert configure_devices(gpus) == ["/device:GPU:0", "/device:GPU:1"]
    assert machine.options.visible_device_list == "0,2"
    assert machine.counts == {"CPU": 1, "GPU": 2}


def test_no_display_goes_by_cuda_order_not_by_nvml_order(machine):
    configure_devices("no-display")
    assert machine.options.visible_device_list == "0,1,2"


def test_no_display_refuses_to_fall_back_on_the_cpu(make_machine):
    make_machine(order=[0])
    with pytest.raises(Error, match="each one drives a display"):
        configure_devices("no-display")


def test_a_limit_on_one_gpu_keeps_growth_for_all(machine):
    configure_devices([0, 2], memory_limit={2: "6GiB"})
    assert machine.limits == [[], [6144]]
    assert not machine.options.allow_growth  # Which is why the variable is needed.
    assert forced_growth() == "true"


def test_a_fraction_is_of_each_gpus_own_memory(machine):
    configure_devices([1, 3], memory_limit=0.5)
    assert machine.limits == [[20 * 1024], [4 * 1024]]


@pytest.mark.parametrize(
    ("limit", "mib"),
    [("6GiB", 6144), ("6 gib", 6144), ("6G", 6144), ("6GB", 5722), ("1.5Gi", 1536)]
    + [("512MiB", 512), ("25%", 20480), (".25", 20480), (1, 81920), ("0=1GiB", 1024)],
)
def test_spellings_of_a_limit(machine, limit, mib):
    configure_devices([0], memory_limit=limit)
    assert machine.limits == [[mib]]


def test_without_growth_a_limit_is_taken_at_once(machine):
    configure_devices([0], memory_growth=False, memory_limit="1GiB")
    training_devices()
    assert (machine.options.allow_growth, forced_growth(), machine.reserved) == (False, None, [])


def test_growth_that_differs_is_growth_for_all_and_a_reservation(machine):
    configure_devices([0, 1, 2], memory_growth={1: False, 2: False}, memory_limit={2: "1000MiB"})
    assert forced_growth() == "true"
    assert machine.reserved == []
    training_devices()
    training_devices()
    (first, most_of_39_gib), second = machine.reserved
    assert first == "/device:GPU:1" and 30 * 1024 < most_of_39_gib < 37 * 1024
    assert second == ("/device:GPU:2", 900)


def test_a_reservation_asks_the_device_for_that_many_bytes(monkeypatch):
    made, empty = [], tf.raw_ops.Empty
    monkeypatch.setattr(tf.raw_ops, "Empty", lambda **arguments: made.append(empty(**arguments)))
    settings._allocate_and_free("/device:CPU:2", 3)
    assert made[0].numpy().nbytes == 3 * 2**20 and made[0].device.endswith("CPU:2")


def test_logical_cpus_hide_the_gpus(machine):
    assert configure_devices(cpu_devices=3) == [f"/device:CPU:{i}" for i in range(3)]
    assert machine.counts == {"CPU": 3, "GPU": 0}


def test_logical_cpus_beside_chosen_gpus_do_not_cost_them_their_growth(machine):
    assert configure_devices([1], cpu_devices=2) == ["/device:GPU:0"]
    assert machine.counts == {"CPU": 2, "GPU": 1}
    assert forced_growth() == "true"


def test_the_last_call_before_the_start_counts(machine):
    configure_devices([1], memory_limit="1GiB")
    configure_devices(memory_growth=False)
    assert machine.options.visible_device_list == "0,1,2,3"
    assert (machine.limits, machine.options.allow_growth, forced_growth()) == ([], False, "false")


@pytest.mark.parametrize(
    "arguments",
    [{}, {"gpus": "no-display"}, {"cpu_devices": 2}, {"memory_limit": 0.3}]
    + [{"memory_growth": False}, {"memory_growth": {0: False}}],
)
def test_after_the_start_only_the_same_call_is_allowed(machine, arguments):
    names = configure_devices(**arguments)
    machine.start()
    assert configure_devices(**arguments) == names
    with pytest.raises(Error, match="already started.*top of the program"):
        configure_devices([1], memory_limit="2GiB")
    if arguments:
        with pytest.raises(Error, match="already started"):
            configure_devices()


def test_growth_cannot_be_had_once_tensorflow_has_started_without_it(machine):
    machine.start()
    assert len(configure_devices(memory_growth=False)) == 4
    with pytest.raises(Error, match="GPU 0 without memory growth"):
        configure_devices()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gpus": 2}, "never a count"),
        ({"gpus": ""}, "GPU indices"),
        ({"gpus": "0,x"}, "GPU indices"),
        ({"gpus": [-1]}, "GPU indices"),
        ({"gpus": [True]}, "GPU indices"),
        ({"gpus": [1, 1]}, "twice"),
        ({"gpus": [4]}, "only GPUs 0 to 3.*--cpu_devices"),
        ({"cpu_devices": 0}, "at least 1"),
        ({"memory_growth": "no"}, "True, False"),
        ({"memory_growth": {7: True}}, "GPU 7"),
        ({"memory_limit": 4096}, "with its unit"),
        ({"memory_limit": "0GiB"}, "with its unit"),
        ({"memory_limit": float("nan")}, "with its unit"),
        ({"memory_limit": "0=1GiB,0=2GiB"}, "twice"),
        ({"memory_limit": "12GiB"}, r"GPU 3 \(GTX 1080\) has only 8192 MiB"),
        ({"gpus": [0, 2], "memory_limit": {1: 0.5}}, r"chosen GPUs are \[0, 2\]"),
    ],
)
def test_a_bad_call_is_explained_and_changes_nothing(machine, arguments, message):
    before = machine.context.config
    with pytest.raises(Error, match=message):
        configure_devices(**arguments)
    assert machine.context.config == before


def test_indices_count_within_cuda_visible_devices(make_machine, monkeypatch):
    machine = make_machine(order=[0, 1])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,2")
    configure_devices([1], memory_limit=0.5)
    assert (machine.options.visible_device_list, machine.limits) == ("1", [[8192]])
    with pytest.raises(Error, match="CUDA_VISIBLE_DEVICES='3,2'"):
        configure_devices([2])


def test_gpus_after_one_that_tensorflow_ignores_are_not_mistaken(make_machine):
    make_machine(tensorflow_sees=[0, 2, 3])
    assert configure_devices([0]) == ["/device:GPU:0"]
    with pytest.raises(Error, match="Leave it out of CUDA_VISIBLE_DEVICES"):
        configure_devices([1])


def test_a_script_with_a_limit_still_runs_without_gpus(cpu_machine, caplog):
    assert configure_devices(memory_limit="6GiB") == ["/device:CPU:0"]
    assert "memory_limit has no effect" in caplog.text


@pytest.mark.slow
def test_in_a_real_process_nothing_starts_tensorflow_early():
    program = """
import sys, tfmgpu.devices as devices
assert "tensorflow" not in sys.modules
from tfmgpu.devices.tensorflow_private import has_started
devices.configure_devices(cpu_devices=2)
devices.describe_hardware(), devices.best_precision(devices.training_devices())
names = devices.configure_devices(cpu_devices=3)
assert not has_started()
import tensorflow as tf
assert [device.name for device in tf.config.list_logical_devices()] == names
assert has_started() and devices.configure_devices(cpu_devices=3) == names
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
