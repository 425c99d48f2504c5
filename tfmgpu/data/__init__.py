"""Problems, and the readers and vocabularies that they are made of.

Names load on first use, so that reading a file or a vocabulary does not import TensorFlow.
"""

# ruff: noqa: F401
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfmgpu.data.images.problem import ImageFolderProblem, ImageSpec
    from tfmgpu.data.problem import Problem
    from tfmgpu.data.series.problem import SeriesSpec, TimeSeriesProblem
    from tfmgpu.data.series.reader import read_series
    from tfmgpu.data.text.fixed_vocabularies import NumberVocabulary
    from tfmgpu.data.text.load_vocabulary import load_vocabulary
    from tfmgpu.data.text.parallel import read_parallel
    from tfmgpu.data.text.problem import Text2TextProblem, TextSpec
    from tfmgpu.data.text.translate import TranslateProblem
    from tfmgpu.data.text.vocabulary import EOS_ID, PAD_ID, Vocabulary
    from tfmgpu.data.tfds import TfdsProblem

_HOMES = {
    "Problem": "problem",
    "EOS_ID": "text.vocabulary",
    "NumberVocabulary": "text.fixed_vocabularies",
    "PAD_ID": "text.vocabulary",
    "Vocabulary": "text.vocabulary",
    "load_vocabulary": "text.load_vocabulary",
    "read_parallel": "text.parallel",
    "Text2TextProblem": "text.problem",
    "TextSpec": "text.problem",
    "TranslateProblem": "text.translate",
    "read_series": "series.reader",
    "SeriesSpec": "series.problem",
    "TimeSeriesProblem": "series.problem",
    "ImageFolderProblem": "images.problem",
    "ImageSpec": "images.problem",
    "TfdsProblem": "tfds",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
