"""Scoring translations against their references."""

import re
from collections.abc import Sequence
from typing import Any

import regex
from sacrebleu.metrics import BLEU, CHRF

from tfmgpu.errors import unknown_name
from tfmgpu.log import log

_TOKENIZERS = ("13a", "none", "intl", "char", "zh")  # sacreBLEU's others need downloads.
_HAN = regex.compile(r"\p{Han}")
# The other scripts that put no spaces between words.
_UNSPACED = regex.compile(
    r"[\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
)
_WORD = regex.compile(r"[\p{L}\p{M}]+")
_QUOTED_SHARE = 0.1  # Chinese may quote so much of those scripts. Japanese is half kana, or more.


def without_bpe(text: str) -> str:
    """Return the words of a text whose pieces are marked as subword-nmt does."""
    return re.sub(r"@@( +|$)", "", text)


class Scorer:
    """sacreBLEU's corpus BLEU and chrF, with its defaults but for BLEU's tokenizer."""

    def __init__(self, references: Sequence[str], bleu_tokenizer: str | None = None) -> None:
        if bleu_tokenizer not in (None, *_TOKENIZERS):
            raise unknown_name("--bleu_tokenizer", bleu_tokenizer, _TOKENIZERS)
        tokenizer = bleu_tokenizer or _tokenizer_for(references)
        if not bleu_tokenizer and tokenizer != "13a":
            log.info(
                f"BLEU uses sacreBLEU's tokenizer {tokenizer}, as the references are in a script "
                "without spaces between words."
            )
        # `force` only silences the warning about text that is already tokenised.
        self._bleu, self._references = BLEU(force=True, tokenize=tokenizer), [references]

    def __call__(self, translations: Sequence[str]) -> dict[str, Any]:
        return {
            "bleu": self._bleu.corpus_score(translations, self._references).score,
            "chrf": CHRF().corpus_score(translations, self._references).score,
            "bleu_signature": str(self._bleu.get_signature()),
        }


def _tokenizer_for(references: Sequence[str]) -> str:
    """Return 13a, unless characters of a script without spaces outnumber the other words."""
    text, han = _HAN.subn(" ", " ".join(references))
    text, unspaced = _UNSPACED.subn(" ", text)
    if han + unspaced <= _WORD.subn("", text)[1]:
        return "13a"
    return "zh" if unspaced <= _QUOTED_SHARE * han else "char"
