"""`data_generators.translate`, and `data_generators.wmt` as it was called in 2017."""

from collections.abc import Iterable, Iterator
from typing import Any

from tfmgpu.data import EOS_ID as EOS
from tfmgpu.t2t.names import catalogue
from tfmgpu.t2t.names.base import TranslateProblem
from tfmgpu.t2t.names.compiling import compile_data
from tfmgpu.t2t.names.text_problems import text2text_txt_iterator, text2text_txt_tab_iterator

__all__ = [
    "EOS",
    "TranslateEndeWmt8k",
    "TranslateEndeWmt32k",
    "TranslateProblem",
    "_compile_data",
    "bi_vocabs_token_generator",
    "character_generator",
    "compile_data",
    "tabbed_generator",
    "token_generator",
]
Encoded = Iterator[dict[str, list[int]]]
_compile_data = compile_data
TranslateEndeWmt8k = vars(catalogue)["TranslateEndeWmt8k"]
TranslateEndeWmt32k = vars(catalogue)["TranslateEndeWmt32k"]


def bi_vocabs_token_generator(
    source_path: str,
    target_path: str,
    source_token_vocab: Any,
    target_token_vocab: Any,
    eos: int | None = None,
) -> Encoded:
    samples = text2text_txt_iterator(source_path, target_path)
    return _encoded(samples, source_token_vocab, target_token_vocab, eos)


def token_generator(
    source_path: str, target_path: str, token_vocab: Any, eos: int | None = None
) -> Encoded:
    return bi_vocabs_token_generator(source_path, target_path, token_vocab, token_vocab, eos)


def character_generator(
    source_path: str, target_path: str, character_vocab: Any, eos: int | None = None
) -> Encoded:
    return token_generator(source_path, target_path, character_vocab, eos)


def tabbed_generator(
    source_path: str, source_vocab: Any, target_vocab: Any, eos: int | None = None
) -> Encoded:
    return _encoded(text2text_txt_tab_iterator(source_path), source_vocab, target_vocab, eos)


def _encoded(
    samples: Iterable[dict[str, str]], inputs: Any, targets: Any, eos: int | None
) -> Encoded:
    end = [] if eos is None else [eos]
    for sample in samples:
        yield {
            "inputs": [*inputs.encode(sample["inputs"]), *end],
            "targets": [*targets.encode(sample["targets"]), *end],
        }
