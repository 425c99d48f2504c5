"""Colocated gradients, optimizers, learning-rate schedules, and a check of gradients."""

from tfmgpu.optimizers.adam import Adam
from tfmgpu.optimizers.check import check_gradients
from tfmgpu.optimizers.gradients import compute_gradients
from tfmgpu.optimizers.keras_optimizers import SGD, Adafactor, AdamW, RMSprop
from tfmgpu.optimizers.warmup import LinearScalingWarmup

__all__ = [
    "SGD",
    "Adafactor",
    "Adam",
    "AdamW",
    "LinearScalingWarmup",
    "RMSprop",
    "check_gradients",
    "compute_gradients",
]
