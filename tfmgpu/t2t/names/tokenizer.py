"""`data_generators.tokenizer`."""

from tfmgpu.data.text.subwords import join_runs as decode
from tfmgpu.data.text.subwords import split_runs as encode

__all__ = ["decode", "encode"]
