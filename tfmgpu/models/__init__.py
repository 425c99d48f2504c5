"""The built-in models. Importing this package registers them and their hparams sets."""

from tfmgpu.models.build import build_model
from tfmgpu.models.transformer import Transformer

__all__ = ["Transformer", "build_model"]
