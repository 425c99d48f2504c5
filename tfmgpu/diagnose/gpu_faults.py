"""What about the GPUs themselves will slow training down."""

import itertools
from collections.abc import Iterator, Sequence

from tfmgpu.devices import notices, settings
from tfmgpu.devices.inventory import take_inventory
from tfmgpu.devices.memory import format_bytes

_CROWDED = 0.25  # Of a GPU's memory; a display and CUDA's own context take less.


def gpu_faults(devices: Sequence[str]) -> Iterator[str]:
    """Yield a sentence for each fault of these devices. Call it before they hold a model."""
    inventory = take_inventory()
    if reason := notices.why_no_gpu(inventory):
        yield reason
    indices = {index for name, index in settings.current().gpu_names().items() if name in devices}
    gpus = {i: gpu for i in sorted(indices) if (gpu := settings.hardware_of(i, inventory))}
    for index, gpu in gpus.items():
        if gpu.display:
            yield notices.display_notice(index, gpu)
        taken = gpu.memory_total - (
            gpu.memory_total if gpu.memory_free is None else gpu.memory_free
        )
        if taken > _CROWDED * gpu.memory_total:
            yield (
                f"GPU {index} has {format_bytes(taken)} of its {format_bytes(gpu.memory_total)} in "
                "use already. Look for another process in nvidia-smi, or leave it out with --gpus."
            )
    if len({(gpu.name, round(gpu.memory_total / 2**30)) for gpu in gpus.values()}) > 1:
        kinds = (f"{i}: {gpu.name}, {format_bytes(gpu.memory_total)}" for i, gpu in gpus.items())
        yield (
            f"The GPUs are unequal ({'; '.join(kinds)}). Each gets the same batch, so the slowest "
            "sets the pace and the smallest the batch. Choose equal ones with --gpus."
        )
    unlinked = [
        f"{i} and {j}"
        for (i, one), (j, other) in itertools.combinations(gpus.items(), 2)
        if one.peers is not None and other.uuid not in one.peers
    ]
    if unlinked:
        yield (
            f"There is no peer-to-peer link between GPUs {', '.join(unlinked)}, so their gradients "
            "go through the host's memory. `nvidia-smi topo -m` shows which are linked."
        )
