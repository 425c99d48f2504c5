"""The generic `translate`, which takes its files from the command line."""

import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import tfmgpu
from tfmgpu.data import TranslateProblem, read_parallel

_TABLE_SUFFIXES = {".tsv", ".tab"}
_LINES_TO_JUDGE = 100


@tfmgpu.register_problem
class Translate(TranslateProblem):
    """Translation from the files that --train and --dev name."""

    data_options = ("train", "dev", *TranslateProblem.data_options)
    dataset_splits = ({"split": "train", "shards": 10}, {"split": "eval", "shards": 1})
    approx_vocab_size = None

    def check_options(self, options: dict[str, Any]) -> dict[str, Any]:
        if "dev" in options and "dev_fraction" in options:
            raise tfmgpu.Error("--dev and --dev_fraction both choose the dev set. Give only one.")
        paths = {flag: _absolute(options[flag]) for flag in ("train", "dev") if flag in options}
        for flag, files in paths.items():
            _group(flag, files)
        return super().check_options(options | paths)

    def source_data_files(self, split: str) -> list[list[str]]:
        if "train" not in self.options:
            raise tfmgpu.Error(
                "The problem translate needs a corpus. Give --train SOURCE TARGET for two files "
                "with one sentence a line, or --train PAIRS.tsv."
            )
        flag = "dev" if split == "eval" else split
        corpora = _group(flag, self.options[flag]) if flag in self.options else []
        for paths in corpora:
            self._refuse_misreading(flag, paths)
        return corpora

    def _refuse_misreading(self, flag: str, paths: list[str]) -> None:
        if not all(Path(path).is_file() for path in paths):
            return  # A pipe can be read only once, and the reader reports missing files.
        pairs = read_parallel(*paths, encoding=self.options.get("encoding"))
        start = list(islice(filter(all, pairs), _LINES_TO_JUDGE))
        if len(paths) == 2 and start and all("\t" in side for pair in start for side in pair):
            raise tfmgpu.Error(
                f"--{flag} takes {paths[0]} as the source and {paths[1]} as the target, but both "
                "look like tables. If each holds pairs, give them names that end in .tsv."
            )
        if flag == "dev" and not start:
            raise tfmgpu.Error(
                f"--dev {' '.join(paths)} has no pair with text on both sides. Check it, or "
                "leave --dev out to hold out some training pairs."
            )


def _absolute(paths: Any) -> list[str]:
    several = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [str(Path(path).expanduser().absolute()) for path in several]


def _group(flag: str, paths: Sequence[str]) -> list[list[str]]:
    """Sort paths into corpora by name alone: a lone file or a .tsv is a table, the rest pair up."""
    corpora: list[list[str]] = []
    waiting: list[str] = []
    for path in paths:
        if not (len(paths) == 1 or _TABLE_SUFFIXES & set(Path(path.lower()).suffixes)):
            waiting.append(path)
        elif waiting:
            break
        else:
            corpora.append([path])
        if len(waiting) == 2:
            corpora.append(waiting)
            waiting = []
    if waiting or not corpora:
        fault = f"{waiting[0]} has no partner" if waiting else "there is none"
        raise tfmgpu.Error(
            f"--{flag} takes files in pairs, source then target, but {fault}. Among several "
            "files, a table of pairs needs a name that ends in .tsv."
        )
    return corpora
