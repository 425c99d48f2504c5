"""`configure_devices`: turns what a user asks for into TensorFlow's device settings."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tfmgpu.devices import arguments, notices, settings, tensorflow_private
from tfmgpu.devices.inventory import take_inventory
from tfmgpu.devices.settings import GpuSettings, Settings
from tfmgpu.errors import Error, require_int

Limit = str | float


def configure_devices(
    gpus: Iterable[int] | str | None = None,
    *,
    memory_growth: bool | Mapping[int, bool] = True,
    memory_limit: Limit | Mapping[int, Limit | None] | None = None,
    cpu_devices: int | None = None,
) -> list[str]:
    """Choose the devices that TensorFlow may use, and how it takes their memory.

    Call it before the first tensor, model or strategy is made. Until then the last call
    counts; afterwards a call that asks for what is in force is harmless.

    Args:
        gpus: Indices as `tfmgpu devices` lists them, in a list or as "0,2"; "no-display"
            for those that drive no display; None for all. The others are never touched.
            Workers of a cluster that share a host divide these GPUs among them.
        memory_growth: Whether memory is taken as it is needed rather than at the start.
            One value, or `{index: value}`.
        memory_limit: A size such as "6GiB", or a fraction of the GPU's memory. One value,
            or `{index: value}`.
        cpu_devices: Makes this many logical CPU devices. Unless `gpus` is given too, they
            are used instead of the GPUs.

    Returns:
        The names of the devices to train on. TensorFlow numbers the chosen GPUs from 0.

    Raises:
        Error: If a GPU is not there, or TensorFlow has started with other settings.
    """
    growth = arguments.parse_growth(memory_growth)
    if cpu_devices is not None:
        require_int("cpu_devices", cpu_devices)
    if gpus is not None:
        indices = choose_gpus(gpus)
    else:
        indices = [] if cpu_devices else list(settings.original().gpus)
    growths = _for_each_gpu("memory_growth", growth, indices)
    chosen = {
        index: replace(gpu, growth=growths.get(index, True))
        for index, gpu in settings_for(indices, settings.original(), memory_limit).items()
    }
    wanted = Settings(chosen, int(cpu_devices or settings.current().cpus))
    put_in_force(wanted)
    settings.process.chose_cpus |= cpu_devices is not None or (gpus is not None and not indices)
    return wanted.names()


def choose_gpus(gpus: object) -> list[int]:
    """Return the indices that `gpus` stands for in this worker, all of which exist."""
    if isinstance(gpus, str) and gpus.strip().replace("_", "-") == arguments.NO_DISPLAY:
        return settings.own_part(_without_displays())
    indices = arguments.parse_gpus(gpus)
    if indices and indices[-1] >= len(settings.physical_gpus()):
        raise notices.missing_gpus(f"GPU {indices[-1]}")
    return settings.own_part(indices)


def _without_displays() -> list[int]:
    inventory, candidates = take_inventory(), settings.on_host()
    hardware = {index: settings.hardware_of(index, inventory) for index in candidates}
    indices = [index for index, gpu in hardware.items() if not (gpu and gpu.display)]
    if not candidates:
        raise notices.missing_gpus("the GPUs that drive no display")
    if not indices:
        raise Error(
            f'gpus="{arguments.NO_DISPLAY}" leaves no GPU, because each one drives a display. '
            "Leave it out to use them anyway, or use the CPU with --cpu_devices=1."
        )
    return indices


def settings_for(indices: list[int], base: Settings, memory_limit: Any) -> dict[int, GpuSettings]:
    """Return the settings that these GPUs have in `base`, with `memory_limit` laid over."""
    parsed = arguments.parse_limits(memory_limit)
    if parsed and not indices and not isinstance(parsed, Mapping):
        notices.say_once("memory_limit has no effect, because no GPU is in use.")
    chosen = {index: base.gpus.get(index, GpuSettings()) for index in indices}
    if limits := _for_each_gpu("memory_limit", parsed, indices):
        inventory = take_inventory()
        for index, limit in limits.items():
            mib = limit.mib(index, settings.hardware_of(index, inventory))
            chosen[index] = replace(chosen[index], limits_mib=(mib,))
    return chosen


def _for_each_gpu(argument: str, value: Any, indices: list[int]) -> Mapping[int, Any]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(indices, value)
    for index in value:
        if index >= len(settings.physical_gpus()):
            raise notices.missing_gpus(f"a {argument} on GPU {index}")
        if index not in indices and not notices.shares_host():
            raise Error(
                f"{argument} names GPU {index}, but the chosen GPUs are {indices}. "
                "Use the same indices as in gpus, which `tfmgpu devices` lists."
            )
    return {index: value[index] for index in value if index in indices}


def put_in_force(wanted: Settings) -> None:
    """Apply `wanted`, or if it is too late for that, check that it holds already."""
    if not tensorflow_private.has_started():
        settings.apply(wanted)
    elif wanted != settings.current():
        raise too_late(wanted)


def too_late(wanted: Settings) -> Error:
    """The error for settings that a started TensorFlow can no longer take."""
    return Error(
        f"TensorFlow has already started with [{settings.current()}], and cannot change to "
        f"[{wanted}]. Move tfmgpu.configure_devices(...) to the top of the program, before the "
        "first tensor, model, dataset or strategy is made. In a notebook, restart the kernel."
    )
