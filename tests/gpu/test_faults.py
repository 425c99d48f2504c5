"""Broken links between GPUs end in a message, never in a silent wait."""

import os
import sys
import threading
import time
from unittest import mock

import pytest

import tfmgpu
from tests.cluster.workers import run_workers
from tests.distribute.reference import create, mlp, regression
from tests.gpu import simulator
from tests.gpu.harness import needs_simulator, on_gpus
from tests.gpu.steps import last_step
from tfmgpu.log import log

slow = pytest.mark.slow
STALLS_SOON = {"TFMGPU_STALL_TIMEOUT": "1"}


@slow
@needs_simulator
@pytest.mark.parametrize(
    ("workers", "gpus", "fault", "message"),
    [
        (1, 2, "nccl_hangs", "NCCL between the GPUs did not finish within 9 s"),
        (1, 2, "nccl_sums_wrongly", "NCCL between the GPUs gave a wrong"),
        (1, 2, "peer_copies_are_lost", "A copy between the GPUs gave a"),
        (2, 2, "nccl_hangs", "NCCL between the workers did not finish"),
        (2, 2, "nccl_fails", "NCCL between the workers failed"),
        (2, 4, "nccl_fails", "NCCL between the workers failed"),
    ],
)
def test_a_bad_link_stops_the_program_with_advice(workers, gpus, fault, message):
    command = [sys.executable, "-c", "import tfmgpu; tfmgpu.MultiWorkerMirroredStrategy()"]
    variables = simulator.variables(gpus, fault=fault) | {"TFMGPU_PROBE_TIMEOUT": "9"}
    for status, output in run_workers(command, workers, seconds=200, **variables):
        assert status == 1, output
        assert message in output and "NCCL_P2P_DISABLE" in output, output


@slow
@on_gpus(2, fresh=True, fault="nccl_fails")
def test_one_host_goes_on_without_an_nccl_that_fails():
    with mock.patch.object(log, "warning") as warning:
        strategy = tfmgpu.MirroredStrategy(jit_compile=False)
    assert "gradients are copied" in warning.call_args.args[0]
    counts = last_step(create(mlp, strategy), *regression(8))
    assert counts.peer_copies and not counts.collectives


@slow
@on_gpus(4, workers=2, fresh=True, fault="nccl_hangs", variables={"TFMGPU_NCCL": "0"})
def test_nccl_can_be_switched_off():
    strategy = tfmgpu.MultiWorkerMirroredStrategy(jit_compile=False)
    assert not last_step(create(mlp, strategy), *regression(8)).collectives


def report_of_a_stall(strategy, awaited):
    """Take a step in which NCCL hangs until a message has `awaited`, and return that message."""
    model, messages = create(mlp, strategy), []
    model.train_on_batch(*regression(8))
    heard = threading.Event()

    def note(message):
        if awaited in message:
            messages.append(message)
            heard.set()

    def mend_link():
        heard.wait()
        time.sleep(2)  # Another worker may still have to report.
        os.environ["SIMULATED_FAULT"] = ""

    os.environ["SIMULATED_FAULT"] = "nccl_hangs"
    threading.Thread(target=mend_link, daemon=True).start()
    with mock.patch.object(log, "error", note):
        model.train_on_batch(*regression(8))
    return messages[0]


@slow
@on_gpus(2, fresh=True, variables=STALLS_SOON)
def test_a_stall_within_a_host_is_reported():
    message = report_of_a_stall(tfmgpu.MirroredStrategy(jit_compile=False), "waiting for each")
    assert "/dev/shm" in message and "peer-to-peer" in message


@slow
@on_gpus(2, workers=2, fresh=True, variables=STALLS_SOON)
def test_a_stall_between_workers_is_reported():
    strategy = tfmgpu.MultiWorkerMirroredStrategy(jit_compile=False)
    assert "NCCL_SOCKET_IFNAME" in report_of_a_stall(strategy, "all workers have reached")
