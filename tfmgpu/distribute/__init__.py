"""Strategies that train any Keras model on several devices, and the step that they share."""

from tfmgpu.distribute.hints import StepHints
from tfmgpu.distribute.mirrored import MirroredStrategy
from tfmgpu.distribute.periodic import PeriodicAveragingStrategy
from tfmgpu.distribute.split import by_hand as _by_hand  # noqa: F401  (It registers a hook.)
from tfmgpu.distribute.split.estimate import MemoryEstimate, estimate_memory
from tfmgpu.distribute.split.on_device import OnDevice
from tfmgpu.distribute.split.strategy import LayerSplitStrategy
from tfmgpu.distribute.split.usage import PeakMemory

__all__ = [
    "LayerSplitStrategy",
    "MemoryEstimate",
    "MirroredStrategy",
    "OnDevice",
    "PeakMemory",
    "PeriodicAveragingStrategy",
    "StepHints",
    "estimate_memory",
]
