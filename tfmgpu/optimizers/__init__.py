"""Optimizers and learning-rate schedules."""

from tfmgpu.optimizers.adam import Adam
from tfmgpu.optimizers.warmup import LinearScalingWarmup

__all__ = ["Adam", "LinearScalingWarmup"]
