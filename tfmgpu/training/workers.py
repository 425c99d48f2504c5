"""How the trainer behaves as one worker among several."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tfmgpu.distribute import join_cluster
from tfmgpu.errors import Error
from tfmgpu.files import explaining_os_errors
from tfmgpu.log import quietly


@contextlib.contextmanager
def as_worker() -> Iterator[Any]:
    """Join the cluster, if there is one, and yield the team. Only its chief logs."""
    team = join_cluster()
    with contextlib.nullcontext() if team.is_chief else quietly():
        yield team


@contextlib.contextmanager
def on_all_workers_or_none() -> Iterator[None]:
    """Raise one worker's mistake on all. The block itself must not talk to the others."""
    team = join_cluster()
    try:
        with explaining_os_errors():
            yield
    except Error as error:
        team.gather(str(error))
        raise
    for rank, message in enumerate(team.gather(None)):
        if message:
            raise Error(f"On worker {rank}: {message}")
