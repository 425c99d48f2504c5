"""Writing a run's model in a form that is served without tfmgpu."""

from tfmgpu.training.export.formats import export

__all__ = ["export"]
