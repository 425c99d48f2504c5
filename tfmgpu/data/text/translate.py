"""Translation problems that read their pairs from files."""

import codecs
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tfmgpu.data.text.corpus import Pair
from tfmgpu.data.text.parallel import read_parallel
from tfmgpu.data.text.problem import Text2TextProblem
from tfmgpu.errors import Error
from tfmgpu.files import PathLike

_PATH_TYPES = (str, os.PathLike)
_PAIRS_TO_JUDGE = 100


class TranslateProblem(Text2TextProblem):
    """Translation from parallel files. Implement `source_data_files`."""

    data_options: tuple[str, ...] = (*Text2TextProblem.data_options, "encoding")
    is_generate_per_split = True

    def source_data_files(self, split: str) -> Sequence[PathLike | Sequence[PathLike]]:
        """Return a split's corpora, each a `(source, target)` pair of paths or one TSV path.

        A relative path is looked for in the working folder and then in `tmp_dir`. With no
        files for "eval", some of the training pairs are held out.
        """
        raise self._missing("source_data_files(split)")

    def check_options(self, options: dict[str, Any]) -> dict[str, Any]:
        try:
            codecs.lookup(options.get("encoding", "utf-8"))
        except (LookupError, TypeError):
            raise Error(
                f"Unknown --encoding {options['encoding']!r}. Name one such as utf-8, utf-16, "
                "cp1252 or latin-1."
            ) from None
        return super().check_options(options)

    def generate_samples(
        self, data_dir: str, tmp_dir: str, dataset_split: str
    ) -> Iterator[dict[str, str]]:
        for paths in self._corpora(dataset_split, tmp_dir):
            pairs = read_parallel(*paths, encoding=self.options.get("encoding"))
            for source, target in _checked(pairs, paths):
                yield {"inputs": source, "targets": target}

    def _corpora(self, split: str, tmp_dir: str) -> list[list[Path]]:
        entries = self.source_data_files(split) or []
        # One bare pair of paths could as well be two TSV files.
        if (
            entries
            and isinstance(entries, (*_PATH_TYPES, tuple))
            and all(isinstance(entry, _PATH_TYPES) for entry in _as_sequence(entries))
        ):
            raise self._bad_entry(entries)
        corpora = []
        for entry in entries:
            paths = _as_sequence(entry)
            if len(paths) not in (1, 2) or not all(isinstance(p, _PATH_TYPES) for p in paths):
                raise self._bad_entry(entry)
            corpora.append([_locate(path, tmp_dir) for path in paths])
        return corpora

    def _bad_entry(self, entry: Any) -> Error:
        return Error(
            f"source_data_files of {self.name} gave {entry!r:.200}. Make it return a list of "
            'local corpora, such as [("train.en", "train.it"), "more.tsv"].'
        )


def _checked(pairs: Iterator[Pair], paths: list[Path]) -> Iterator[Pair]:
    """Pass the pairs on, but refuse a corpus that has none, or that is really two tables."""
    whole = with_tabs = 0
    for source, target in pairs:
        if whole < _PAIRS_TO_JUDGE and source and target:
            whole += 1
            with_tabs += "\t" in source and "\t" in target
        yield source, target
    names = " and ".join(map(str, paths))
    if not whole:
        raise Error(f"There is no pair with text on both sides in {names}. Check the corpus.")
    if len(paths) == 2 and with_tabs == whole > 1:
        raise Error(
            f"{names} were taken as source and target, but both look like tables. If each holds "
            "pairs, give them names that end in .tsv; otherwise cut out the column of text."
        )


def _as_sequence(entry: Any) -> Sequence[Any]:
    return entry if isinstance(entry, list | tuple) else [entry]


def _locate(path: PathLike, tmp_dir: str) -> Path:
    given = Path(path).expanduser()
    in_tmp_dir = tmp_dir / given
    return in_tmp_dir if in_tmp_dir.exists() and not given.exists() else given
