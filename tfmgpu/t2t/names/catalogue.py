"""The classes of `data_generators.translate_ende` and its like, for problems to build on."""

from tfmgpu.t2t.names.base import TranslateProblem
from tfmgpu_problems import corpora

_CLASSES = (
    corpora.TranslateEndeWmt8k,
    corpora.TranslateEndeWmt32k,
    corpora.TranslateEnfrWmtSmall8k,
    corpora.TranslateEnfrWmtSmall32k,
    corpora.TranslateEnviIwslt32k,
)
__all__ = [ours.__name__ for ours in _CLASSES]
globals().update({c.__name__: type(c.__name__, (TranslateProblem, c), {}) for c in _CLASSES})
