"""The strategies by the names that `--strategy` gives them."""

from collections.abc import Sequence
from typing import Any

from tfmgpu.distribute import LayerSplitStrategy, MirroredStrategy, PeriodicAveragingStrategy
from tfmgpu.errors import unknown_name

_CLASSES = {
    "auto": MirroredStrategy,
    "mirrored": MirroredStrategy,
    "periodic": PeriodicAveragingStrategy,
    "layer_split": LayerSplitStrategy,
}


def make_strategy(name: str, devices: int | Sequence[str] | None, keywords: dict[str, Any]) -> Any:
    if name not in _CLASSES:
        raise unknown_name("--strategy", name, _CLASSES)
    return _CLASSES[name](devices, **keywords)


def count_replicas(name: str, devices: Sequence[str]) -> int:
    """Return how many copies of the model a strategy keeps on these devices."""
    return 1 if name == "layer_split" else len(devices)
