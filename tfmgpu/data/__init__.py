"""Problems, and the readers and vocabularies that they are made of.

Names load on first use, so that reading a file or a vocabulary does not import TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfmgpu.data.problem import Problem
    from tfmgpu.data.text.parallel import read_parallel
    from tfmgpu.data.text.problem import Text2TextProblem, TextSpec
    from tfmgpu.data.text.translate import TranslateProblem
    from tfmgpu.data.text.vocabulary import EOS_ID, PAD_ID, Vocabulary, load_vocabulary

__all__ = [
    "EOS_ID",
    "PAD_ID",
    "Problem",
    "Text2TextProblem",
    "TextSpec",
    "TranslateProblem",
    "Vocabulary",
    "load_vocabulary",
    "read_parallel",
]
# Those that need no TensorFlow come first.
_MODULES = ("problem", "text.parallel", "text.vocabulary", "text.problem", "text.translate")


def __getattr__(name: str) -> Any:
    for module in _MODULES if name in __all__ else ():
        names = vars(importlib.import_module(f"{__name__}.{module}"))
        if name in names:
            return names[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
