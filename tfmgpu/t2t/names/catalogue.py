"""The classes of `data_generators.translate_ende` and its like, for problems to build on."""

from typing import Any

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


def _source_data_files(self: Any, split: str) -> list[Any]:
    additional = self.additional_training_datasets if split == "train" else []
    return [*self.entries.get(split, []), *additional]


_MEMBERS = {"additional_training_datasets": (), "source_data_files": _source_data_files}
globals().update({c.__name__: type(c.__name__, (TranslateProblem, c), _MEMBERS) for c in _CLASSES})
