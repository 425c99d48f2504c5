"""The devices that strategies and commands get, and what they leave as the program set it."""

import os

import pytest
import tensorflow as tf

from tfmgpu import Error, configure_devices
from tfmgpu.devices import configure_from_flags, training_devices

CPUS = [f"/device:CPU:{i}" for i in range(4)]
GPUS = [f"/device:GPU:{i}" for i in range(4)]


def split(kind, index, *limits):
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices(kind)[index],
        [tf.config.LogicalDeviceConfiguration(limit) for limit in limits],
    )


@pytest.mark.parametrize("choose", [training_devices, configure_from_flags])
class TestDefaults:
    def test_every_gpu_with_growth(self, machine, choose):
        assert choose() == GPUS
        assert machine.options.allow_growth

    def test_hidden_gpus_stay_hidden(self, machine, choose):
        tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[1:3], "GPU")
        assert choose() == GPUS[:2]
        assert machine.options.visible_device_list == "1,2"

    def test_growth_that_was_switched_off_stays_off(self, machine, choose):
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, False)
        choose()
        assert not machine.options.allow_growth

    def test_the_growth_variable_is_obeyed(self, machine, choose, monkeypatch):
        monkeypatch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", "false")
        choose()
        assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "false"

    def test_a_gpu_split_in_two_stays_split(self, make_machine, choose):
        machine = make_machine(order=[2])
        split("GPU", 0, 1000, 2000)
        assert choose() == GPUS[:2]
        assert machine.limits == [[1000, 2000]]
        assert "TF_FORCE_GPU_ALLOW_GROWTH" not in os.environ

    def test_logical_cpus_are_kept(self, cpu_machine, choose):
        split("CPU", 0, None, None, None)
        assert choose() == CPUS[:3]

    def test_an_earlier_configuration_is_kept(self, machine, choose):
        configure_devices([1, 2], memory_limit={1: "1GiB"}, memory_growth={2: False})
        before = machine.context.config
        assert choose() == GPUS[:2]
        assert machine.context.config == before
        assert [name for name, _ in machine.reserved] == [GPUS[1]]

    def test_a_started_tensorflow_is_taken_as_it_is(self, machine, choose):
        machine.start()
        assert choose() == GPUS

    def test_the_display_is_named_once(self, machine, choose, caplog):
        choose(), choose()
        assert caplog.text.count("GPU 3 (GTX 1080) drives a display") == 1
        assert "--gpus=no-display" in caplog.text


def test_a_display_that_is_not_used_is_not_named(machine, caplog):
    assert training_devices(3) == GPUS[:3]
    assert not caplog.text


def test_every_spelling_of_a_name(machine):
    logical = tf.config.LogicalDevice("/device:GPU:3", "GPU")
    names = ["gpu:1", "/GPU:0", "/job:localhost/replica:0/task:0/device:GPU:2", logical, "/cpu:0"]
    assert training_devices(names) == [GPUS[1], GPUS[0], GPUS[2], GPUS[3], CPUS[0]]
    assert training_devices("GPU:1") == [GPUS[1]]


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        (5, "Asked for 5 devices.*cpu_devices=5"),
        (0, "at least 1"),
        (True, "whole number"),
        ([], "empty"),
        (["GPU:4"], "Unknown device 'GPU:4'.*cpu_devices"),
        (["/job:worker/task:1/GPU:0"], "Unknown device"),
        ([0, 1], "Unknown device 0"),
        (["GPU:0", "/gpu:0"], "twice.*cpu_devices"),
    ],
)
def test_bad_devices(machine, devices, message):
    with pytest.raises(Error, match=message):
        training_devices(devices)


def test_worker_gpu_takes_the_first_and_hides_the_rest(machine):
    assert configure_from_flags(worker_gpu=2) == GPUS[:2]
    assert machine.options.visible_device_list == "0,1"


def test_flags_for_gpus_and_limits(machine):
    assert configure_from_flags(gpus="0,2", memory_limit="0=6GiB,2=0.5") == GPUS[:2]
    assert (machine.options.visible_device_list, machine.limits) == ("0,2", [[6144], [8192]])


@pytest.mark.parametrize(("flags", "count"), [({"cpu_devices": 2}, 2), ({"worker_gpu": 0}, 1)])
def test_flags_for_the_cpu_leave_the_gpus_untouched(machine, caplog, flags, count):
    assert configure_from_flags(**flags) == CPUS[:count]
    assert machine.counts == {"CPU": count, "GPU": 0}
    assert not caplog.text
    machine.start()
    configure_from_flags()
    assert "GPUs were hidden earlier" in caplog.text


@pytest.mark.parametrize("started", [False, True])
def test_fewer_cpus_than_the_program_made(cpu_machine, started):
    split("CPU", 0, *[None] * 4)
    if started:
        cpu_machine.start()
    assert configure_from_flags(cpu_devices=2) == CPUS[:2]
    assert cpu_machine.counts["CPU"] == 4


def test_after_the_start_flags_choose_among_what_there_is(machine):
    configure_devices([0, 2, 3], memory_limit={0: "1GiB"})
    machine.start()
    assert configure_from_flags(gpus="2,3") == GPUS[1:3]
    assert configure_from_flags(worker_gpu=1, memory_limit="1GiB") == GPUS[:1]
    assert configure_from_flags(cpu_devices=1) == CPUS[:1]
    for flags in ({"gpus": "1"}, {"worker_gpu": 4}, {"cpu_devices": 2}, {"memory_limit": "0.5"}):
        with pytest.raises(Error, match="already started"):
            configure_from_flags(**flags)


def test_without_gpus_the_default_is_the_cpu_with_a_notice(cpu_machine, caplog):
    assert configure_from_flags() == CPUS[:1]
    assert "No GPU was found" in caplog.text


@pytest.mark.parametrize("flags", [{"worker_gpu": 1}, {"gpus": "0"}, {"gpus": "no-display"}])
def test_gpus_that_are_not_there(cpu_machine, flags):
    with pytest.raises(Error, match="sees no GPU.*--cpu_devices"):
        configure_from_flags(**flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"worker_gpu": 8}, "Asked for 8 GPUs.*--cpu_devices=8"),
        ({"worker_gpu": -1}, "--worker_gpu must be"),
        ({"worker_gpu": 1, "gpus": "0,1"}, "only one"),
        ({"worker_gpu": 1, "cpu_devices": 2}, "only one"),
        ({"gpus": "0", "cpu_devices": 2}, "only one"),
    ],
)
def test_bad_flags(machine, flags, message):
    with pytest.raises(Error, match=message):
        configure_from_flags(**flags)
