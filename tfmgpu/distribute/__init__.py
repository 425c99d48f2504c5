"""Strategies that train any Keras model on several devices, and the step that they share."""

from tfmgpu.distribute.batches import worker_rows
from tfmgpu.distribute.hints import StepHints
from tfmgpu.distribute.mirrored import MirroredStrategy
from tfmgpu.distribute.periodic import PeriodicAveragingStrategy
from tfmgpu.distribute.split import by_hand as _by_hand  # noqa: F401  (It registers a hook.)
from tfmgpu.distribute.split.estimate import MemoryEstimate, estimate_memory
from tfmgpu.distribute.split.on_device import OnDevice
from tfmgpu.distribute.split.strategy import LayerSplitStrategy
from tfmgpu.distribute.split.usage import PeakMemory
from tfmgpu.distribute.workers.mirrored import MultiWorkerMirroredStrategy
from tfmgpu.distribute.workers.periodic import MultiWorkerPeriodicAveragingStrategy
from tfmgpu.distribute.workers.team import Team, join_cluster

__all__ = [
    "LayerSplitStrategy",
    "MemoryEstimate",
    "MirroredStrategy",
    "MultiWorkerMirroredStrategy",
    "MultiWorkerPeriodicAveragingStrategy",
    "OnDevice",
    "PeakMemory",
    "PeriodicAveragingStrategy",
    "StepHints",
    "Team",
    "estimate_memory",
    "join_cluster",
    "worker_rows",
]
