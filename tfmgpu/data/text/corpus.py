"""A problem's raw sentence pairs, gathered on disk and divided into splits."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tfmgpu.data.shuffle import Spool
from tfmgpu.errors import Error

Pair = tuple[str, str]
_GROUPS = 1 << 20


class Corpus:
    """The pairs of each split, without those that have an empty side."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._digest = hashlib.sha256()
        self.splits: dict[str, Spool] = {}
        self.empty: Counter[str] = Counter()
        self.characters: Counter[str] = Counter()  # As added, before any holding out.

    @property
    def sha256(self) -> str:
        """A hash of all that was added."""
        return self._digest.hexdigest()

    def add(self, split: str, pairs: Iterable[tuple[Any, Any]]) -> None:
        """Read a split's pairs."""
        spool = self._new(split)
        self._digest.update(split.encode() + b"\xfd")
        for source, target in pairs:
            encoded = self._serialized(source, target)
            self._digest.update(encoded)
            if self._is_filled(source) and self._is_filled(target):
                spool.append((source, target), len(encoded))
                self.characters[split] += len(source) + len(target)
            else:
                self.empty[split] += 1

    def hold_out(self, split: str, count: int) -> int:
        """Move about `count` training pairs to `split`, and return how many it was.

        Pairs with the same source go together, so none of the new split is trained on.
        """
        train = self.splits["train"]
        sizes = np.zeros(_GROUPS, np.int32)
        for source, _ in train:
            sizes[self._group(source)] += 1
        chosen = _choose_groups(sizes, count)
        rest, held = Spool(self._folder), self._new(split)
        for source, target in train:
            spool = held if chosen[self._group(source)] else rest
            spool.append((source, target), len(source) + len(target))
        train.close()
        self.splits["train"] = rest
        return len(held)

    def training_text(self, max_pairs: int | None = None) -> Iterator[str]:
        """Yield both sides of the training pairs, shuffled, so that any start is a fair sample."""
        for pair in islice(self.splits["train"].shuffled(), max_pairs):
            yield from pair

    def close(self) -> None:
        """Give the disk space back."""
        for spool in self.splits.values():
            spool.close()

    def _new(self, split: str) -> Spool:
        if split in self.splits:
            self.splits[split].close()
        self.splits[split] = Spool(self._folder)
        return self.splits[split]

    def _serialized(self, source: Any, target: Any) -> bytes:
        try:  # The two separators never occur in UTF-8.
            return b"%b\xff%b\xfe" % (source.encode(), target.encode())
        except UnicodeEncodeError as error:
            raise Error(
                f"The text {error.object!r:.200} holds a lone surrogate, which is no "
                "character. Read its file with the right encoding."
            ) from error

    def _is_filled(self, side: Any) -> bool:
        return bool(side.strip())

    def _group(self, source: Any) -> int:
        """Number a source, alike for those that differ only in case and spacing."""
        return zlib.crc32("".join(source.casefold().split()).encode()) % _GROUPS


class EncodedCorpus(Corpus):
    """A corpus whose sides are arrays of ids, without EOS."""

    def _serialized(self, source: Any, target: Any) -> bytes:
        return b"%d %d %b%b" % (len(source), len(target), source, target)

    def _is_filled(self, side: Any) -> bool:
        return bool(side)

    def _group(self, source: Any) -> int:
        return zlib.crc32(source) % _GROUPS


def _choose_groups(sizes: np.ndarray, count: int) -> np.ndarray:
    """Mark groups that come to `count` pairs or just under, and leave at least one unmarked."""
    chosen = np.zeros(len(sizes), bool)
    groups = np.flatnonzero(sizes)
    if len(groups) > 1:
        # A stock phrase that comes a thousand times would be most of the split.
        usual = groups[sizes[groups] <= max(count // 20, int(np.median(sizes[groups])))]
        fitting = usual[np.cumsum(sizes[usual]) <= count][: len(groups) - 1]
        chosen[fitting if len(fitting) else groups[sizes[groups].argmin()]] = True
    return chosen
