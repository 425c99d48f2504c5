"""Strategies that train any Keras model on several devices, and the step that they share."""

from tfmgpu.distribute.hints import StepHints
from tfmgpu.distribute.mirrored import MirroredStrategy
from tfmgpu.distribute.periodic import PeriodicAveragingStrategy

__all__ = ["MirroredStrategy", "PeriodicAveragingStrategy", "StepHints"]
