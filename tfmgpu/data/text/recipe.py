"""How a problem comes by its vocabulary, known before the work of learning it is done."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tfmgpu.data.text.corpus import Corpus
from tfmgpu.data.text.vocabulary import (
    UNKNOWN_TOKEN,
    SubwordVocabulary,
    TokenVocabulary,
    Vocabulary,
)
from tfmgpu.errors import Error

_MAX_WHOLE_TOKENS = 65536


@dataclass(frozen=True)
class VocabularyRecipe:
    """Either the `given` vocabularies, or the settings for learning a joint one."""

    given: Mapping[str, Vocabulary] = field(default_factory=dict)
    kind: str = SubwordVocabulary.kind
    size: int | None = None  # None suits it to the corpus.
    reserved: tuple[str, ...] = ()
    unknown: str = UNKNOWN_TOKEN
    max_samples: int | None = None
    own_text: Callable[[], Iterable[str] | None] = lambda: None

    def identity(self) -> list[Any]:
        """Return all that decides the vocabulary, apart from the training text."""
        text = hashlib.sha256()
        for line in self.own_text() or ():
            text.update(line.encode(errors="replace") + b"\xff")
        given = {side: vocabulary.sha256 for side, vocabulary in self.given.items()}
        settings = self.kind, self.size, self.reserved, self.unknown, self.max_samples
        return [given, *settings, text.hexdigest()]

    def encoders(self, corpus: Corpus) -> Mapping[str, Vocabulary]:
        """Return the vocabularies under "inputs" and "targets"."""
        if self.given:
            return self.given
        texts = self.own_text() or corpus.training_text(self.max_samples)
        joint: Vocabulary
        if self.kind == TokenVocabulary.kind:
            size = self.size or _MAX_WHOLE_TOKENS
            joint = TokenVocabulary.learn(texts, size, self.reserved, self.unknown)
        else:
            size = self.size or _suitable_subwords(corpus.characters["train"])
            joint = SubwordVocabulary.learn(texts, size, self.reserved, chosen=bool(self.size))
        return {"inputs": joint, "targets": joint}


def _suitable_subwords(characters: int) -> int:
    """Return a size at which most subwords are seen often enough for a model to learn them."""
    steps = ((1e5, 1024), (5e5, 2048), (2e6, 4096), (2e7, 8192), (2e8, 16384))
    return next((size for limit, size in steps if characters < limit), 32768)


def read_tokens(path: Path, unknown: str) -> TokenVocabulary:
    """Read a user's list of tokens, one a line."""
    try:
        lines = path.read_bytes().decode("utf-8-sig").split("\n")
    except OSError as error:
        raise Error(
            f"Cannot read the vocabulary {path}: {error.strerror}. Put it there, or leave "
            "vocab_filename unset to take the tokens from the corpus."
        ) from error
    except UnicodeError as error:
        raise Error(f"The vocabulary {path} is not UTF-8. Save it as that.") from error
    for number, line in enumerate(lines, 1):
        if len(line.split()) > 1:
            raise Error(f"Line {number} of {path} has several tokens. Write one a line.")
    return TokenVocabulary.of((line.strip() for line in lines if line.strip()), unknown)
