"""`data_generators.translate`, and `data_generators.wmt` as it was called in 2017."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tfmgpu import files
from tfmgpu.data import EOS_ID as EOS
from tfmgpu.data.text.sources import read_source
from tfmgpu.t2t.names.base import TranslateProblem
from tfmgpu.t2t.names.text_problems import text2text_txt_iterator, text2text_txt_tab_iterator

__all__ = [
    "EOS",
    "TranslateProblem",
    "_compile_data",
    "bi_vocabs_token_generator",
    "character_generator",
    "compile_data",
    "tabbed_generator",
    "token_generator",
]
Encoded = Iterator[dict[str, list[int]]]


def compile_data(tmp_dir: str, datasets: Sequence[Any], filename: str) -> str:
    """Write the corpora to FILENAME.lang1 and .lang2 unless they are there; return the prefix."""
    prefix = files.make_folder(tmp_dir) / filename
    paths = Path(f"{prefix}.lang1"), Path(f"{prefix}.lang2")
    if all(path.exists() for path in paths):
        return str(prefix)
    with (
        files.replacing(paths[0]) as first,
        files.replacing(paths[1]) as second,
        first.open("w", encoding="utf-8") as sources,
        second.open("w", encoding="utf-8") as targets,
    ):
        for entry in datasets:
            for pair in filter(all, read_source(entry, tmp_dir)):
                for stream, text in zip((sources, targets), pair, strict=True):
                    print(text.replace("\n", " ").replace("\r", " "), file=stream)
    return str(prefix)


_compile_data = compile_data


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
