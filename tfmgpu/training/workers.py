"""How the trainer behaves as one worker among several."""

import contextlib
from collections.abc import Iterator

from tfmgpu.distribute import ProcessGroup, join_cluster
from tfmgpu.errors import Error
from tfmgpu.files import explaining_os_errors
from tfmgpu.log import quietly


@contextlib.contextmanager
def as_worker() -> Iterator[ProcessGroup]:
    """Join the cluster, if there is one, and yield its process group. Only its chief logs."""
    process_group = join_cluster()
    with contextlib.nullcontext() if process_group.is_chief else quietly():
        yield process_group


@contextlib.contextmanager
def on_all_workers_or_none(process_group: ProcessGroup) -> Iterator[None]:
    """Raise one worker's mistake on all. The block itself must not talk to the others."""
    try:
        with explaining_os_errors():
            yield
    except Error as error:
        process_group.gather(str(error))
        raise
    for rank, message in enumerate(process_group.gather(None)):
        if message:
            raise Error(f"On worker {rank}: {message}")
