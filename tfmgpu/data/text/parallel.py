"""Sentence pairs from two line-aligned files or from one tab-separated file."""

import re
from collections.abc import Iterator
from itertools import islice

from tfmgpu.data.text.lines import TextFile, open_text, say_once
from tfmgpu.data.text.tsv import read_tsv
from tfmgpu.errors import Error
from tfmgpu.files import PathLike

_MARKUP = re.compile(r"\s*(<\?xml |<!doctype |<html[ >]|<tmx |<(src|ref)set |\{\\rtf)", re.I)


def read_parallel(
    source: PathLike, target: PathLike | None = None, *, encoding: str | None = None
) -> Iterator[tuple[str, str]]:
    """Yield the (source, target) sentence pairs of a corpus, in bounded memory.

    Sentences are stripped of surrounding white space, and pairs with an empty side are
    yielded too. The files are checked to their ends before the first pair is yielded.

    Args:
        source: A file with one sentence on each line or, without `target`, a tab-separated
            file whose first two columns are the pair. It may be compressed.
        target: The translations of `source`, line by line.
        encoding: How to read a file that is not Unicode, where that is in doubt.

    Raises:
        Error: If a file is not text, is ambiguous, or differs from the other in length.
    """
    with open_text(source, encoding) as sources:
        _refuse_markup(sources)
        if target is None:
            yield from read_tsv(sources)
            return
        with open_text(target, encoding) as targets:
            _refuse_markup(targets)
            count = _pair_count(sources, targets)
            sides = (map(str.strip, side.lines()) for side in (sources, targets))
            yield from islice(zip(*sides, strict=False), count)


def _refuse_markup(text: TextFile) -> None:
    if _MARKUP.match(first := next(text.lines(), "")):
        raise Error(
            f"{text.name} is XML, HTML or RTF, not plain text: it begins {first[:40]!r}. If it is "
            "a download, check that it is not an error page. Otherwise export it as plain text, "
            "one sentence on each line."
        )


def _pair_count(sources: TextFile, targets: TextFile) -> int:
    if sources.last_filled_line == targets.last_filled_line:
        return sources.last_filled_line
    if sources.line_count != targets.line_count:
        raise Error(
            f"{sources.name} has {sources.last_filled_line} lines and {targets.name} has "
            f"{targets.last_filled_line}, not counting blank lines at the end. Each line must "
            "translate the same line of the other file: find where one was lost or split, or "
            "check that the files belong together."
        )
    shorter, longer = sorted((sources, targets), key=lambda text: text.last_filled_line)
    say_once(
        f"{shorter.name} is blank after line {shorter.last_filled_line}, while {longer.name} has "
        f"text up to line {longer.last_filled_line}. Check that their last lines still match."
    )
    return longer.last_filled_line
