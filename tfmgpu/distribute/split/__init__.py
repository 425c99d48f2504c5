"""Model parallelism: consecutive layers on consecutive devices."""

from tfmgpu.distribute.split.estimate import MemoryEstimate, estimate_memory
from tfmgpu.distribute.split.on_device import OnDevice
from tfmgpu.distribute.split.strategy import LayerSplitStrategy
from tfmgpu.distribute.split.usage import PeakMemory

__all__ = ["LayerSplitStrategy", "MemoryEstimate", "OnDevice", "PeakMemory", "estimate_memory"]
