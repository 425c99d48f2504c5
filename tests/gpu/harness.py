"""`on_gpus`: runs the body of a test in other processes, which have simulated GPUs.

A process cannot change its GPUs once TensorFlow has started, and one that hangs must be killed.
Run as a module, this file is such a process: it takes the paths of pickled calls from its input.
"""

import atexit
import functools
import importlib
import pickle
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest

from tests.cluster.workers import Workers, python
from tests.gpu import simulator

needs_simulator = pytest.mark.skipif(
    bool(simulator.why_unavailable()),
    reason=f"GPUs cannot be simulated here: {simulator.why_unavailable()}",
)
_kept = {}  # The latest processes, by their settings, for the next test that asks for the same.


def on_gpus(gpus=2, *, workers=1, fresh=False, seconds=600, variables=None, **hardware):
    """Decorate a test. Its arguments must be such as pickle takes, like `tmp_path`.

    Args:
        gpus: How many the host has. Workers divide them.
        workers: How many processes run the body, as a cluster.
        fresh: Whether it needs processes of its own, as to call `configure_devices`.
        seconds: After this time it counts as hanging.
        variables: More environment variables.
        **hardware: As for `simulator.variables`.
    """

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            environment = simulator.variables(gpus, **hardware) | (variables or {})
            key = (workers, *environment.items())
            if fresh or key not in _kept:
                _close_kept()
                _kept[key] = Workers(python(__name__), workers, **environment)
            failures = ["Interrupted."]
            try:
                failures = _call(_kept[key], (test.__module__, test.__name__, arguments), seconds)
            finally:
                if fresh or failures:
                    _close_kept()
            if failures:
                pytest.fail("\n".join(failures), pytrace=False)

        run.body = test
        return needs_simulator(run)

    return decorate


@atexit.register
def _close_kept():
    while _kept:
        _kept.popitem()[1].close()


def _call(workers, call, seconds):
    """Return what went wrong in any worker, with the output of all."""
    with tempfile.TemporaryDirectory() as folder:
        requests = {rank: Path(folder, str(rank)) for rank in workers.processes}
        for rank, request in requests.items():
            request.write_bytes(pickle.dumps(call))
            workers.tell(rank, str(request))
        deadline, failures = time.monotonic() + seconds, []
        while requests and not failures:
            time.sleep(0.05)
            for rank, request in list(requests.items()):
                if not request.exists():
                    del requests[rank]
                    if report := request.with_suffix(".report").read_text():
                        failures.append(f"Worker {rank} failed:\n{report}")
                elif (status := workers.processes[rank].poll()) is not None:
                    failures.append(f"Worker {rank} exited with status {status}.")
                elif time.monotonic() > deadline:
                    failures.append(f"Worker {rank} hangs: it is not done after {seconds} s.")
    return failures and [*failures, workers.all_output()]


def _serve():
    for line in sys.stdin:
        request, report = Path(line.strip()), ""
        module, name, arguments = pickle.loads(request.read_bytes())
        try:
            getattr(importlib.import_module(module), name).body(**arguments)
        except BaseException as error:  # pytest's own failures are no `Exception`.
            # pytest has not rewritten the assertions here, so the variables tell instead.
            frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
            values = (f"  {name} = {value!r:.300}\n" for name, value in frame.f_locals.items())
            report = "".join([traceback.format_exc(), *values])
        request.with_suffix(".report").write_text(report)
        request.unlink()


if __name__ == "__main__":
    _serve()
