"""From a corpus and its vocabularies to the files of a data folder."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tfmgpu.data.folder import DataFolder
from tfmgpu.data.shards import split_file
from tfmgpu.data.text.corpus import Corpus, EncodedCorpus, Pair
from tfmgpu.data.text.examples import EncodedPair, write_examples
from tfmgpu.data.text.vocabulary import EOS_ID, Vocabulary
from tfmgpu.errors import Error
from tfmgpu.log import log

SIDES = ("inputs", "targets")
_CHUNK_CHARACTERS = 1 << 18
_TEXT = "text.jsonl"


def write_data(
    folder: DataFolder,
    fingerprint: str,
    corpus: Corpus,
    encoders: Mapping[str, Vocabulary],
    shards: Mapping[str, int],
    max_tokens: int,
    **notes: Any,
) -> None:
    """Encode and write every split that has pairs, and only then replace the old data.

    All `encoders` are stored, not only those of the two sides. `notes` go in the manifest.
    """
    is_encoded = isinstance(corpus, EncodedCorpus)
    inputs, targets = (encoders[side] for side in SIDES)
    with folder.staging() as staging:
        splits: dict[str, dict[str, int]] = {}
        hashes = {side: vocabulary.sha256 for side, vocabulary in encoders.items()}
        for split, spool in corpus.splits.items():
            if not spool:
                continue
            is_training = split == "train"
            if not is_training:
                path = staging / split_file(folder.name, split, _TEXT)
                decoded = (
                    (inputs.decode(source), targets.decode(target)) for source, target in spool
                )
                hashes[f"{split} text"] = _write_text(decoded if is_encoded else spool, path)
            too_long = Counter(dropped_too_long=0, cut_too_long=0)
            ordered = spool.shuffled() if is_training else iter(spool)
            pairs = _checked(ordered if is_encoded else _encode(ordered, encoders), encoders, split)
            pairs = _within(max_tokens, pairs, too_long, drop=is_training)
            count = shards.get(split, 1)
            totals, hashes[split] = write_examples(
                pairs, len(spool), staging, folder.name, split, count
            )
            splits[split] = {
                **totals,
                "dropped_empty": corpus.empty[split],
                **too_long,
                "shards": count,
            }
            if not totals["examples"]:
                raise Error(
                    f"All {len(spool):,} training pairs are longer than {max_tokens:,} tokens. "
                    "Give one sentence a line."
                )
            _report(split, splits[split], max_tokens)
        summary = {
            "data_id": fingerprint_of(hashes),
            "vocab_size": encoders["targets"].vocab_size,
            "splits": splits,
        }
        saved = {side: v.save(staging, f"{folder.name}.vocab") for side, v in encoders.items()}
        folder.publish(staging, fingerprint, summary=summary, vocabularies=saved, **notes)


def read_text(folder: DataFolder, split: str) -> Iterator[Pair]:
    """Yield the pairs of an eval or test split as they were given."""
    with folder.file(split_file(folder.name, split, _TEXT)).open("rb") as lines:
        for line in lines:
            source, target = json.loads(line)
            yield source, target


def fingerprint_of(content: Any) -> str:
    """Hash anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()


def outside_vocabulary(ids: Sequence[int], size: int, where: str) -> Error:
    """Return the error for `ids` of which one does not belong to a vocabulary of `size`."""
    return Error(
        f"{where} have the id {min(ids) if min(ids) < 0 else max(ids)}, which is outside their "
        f"vocabulary of {size} entries. Use the vocabulary that the ids were made with."
    )


def _write_text(pairs: Iterable[Pair], path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for pair in pairs:
            line = json.dumps(pair, ensure_ascii=False).encode() + b"\n"
            digest.update(line)
            file.write(line)
    return digest.hexdigest()


def _encode(pairs: Iterable[Pair], encoders: Mapping[str, Vocabulary]) -> Iterator[EncodedPair]:
    for chunk in _chunks(pairs):
        sources = encoders["inputs"].encode_all([source for source, _ in chunk])
        targets = encoders["targets"].encode_all([target for _, target in chunk])
        yield from zip(sources, targets, strict=True)


def _checked(
    pairs: Iterable[EncodedPair], encoders: Mapping[str, Vocabulary], split: str
) -> Iterator[EncodedPair]:
    sizes = [(side, encoders[side].vocab_size) for side in SIDES]
    with_reserved = 0
    for pair in pairs:
        for ids, (side, size) in zip(pair, sizes, strict=True):
            if ids and not EOS_ID < min(ids) <= max(ids) < size:
                if min(ids) < 0 or max(ids) >= size:
                    raise outside_vocabulary(ids, size, f"The {side} of the {split} split")
                with_reserved += 1
        yield pair
    if with_reserved:
        log.warning(
            f"{with_reserved:,} sentences of the {split} split hold the id 0 or 1, which a model "
            "takes for padding and the end. A list of tokens should begin with <pad> and <EOS>."
        )


def _chunks(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    chunk: list[Pair] = []
    characters = 0
    for pair in pairs:
        chunk.append(pair)
        characters += len(pair[0]) + len(pair[1])
        if characters >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def _within(
    max_tokens: int, pairs: Iterable[EncodedPair], too_long: Counter[str], drop: bool
) -> Iterator[EncodedPair]:
    """Add EOS, and drop or cut what is then too long."""
    for source, target in pairs:
        if len(source) >= max_tokens or len(target) >= max_tokens:
            too_long["dropped_too_long" if drop else "cut_too_long"] += 1
            if drop:
                continue
            source, target = source[: max_tokens - 1], target[: max_tokens - 1]
        yield [*source, EOS_ID], [*target, EOS_ID]


def _report(split: str, totals: dict[str, int], max_tokens: int) -> None:
    log.info(
        f"The {split} split has {totals['examples']:,} pairs, with {totals['input_tokens']:,} "
        f"source and {totals['target_tokens']:,} target tokens."
    )
    notices = {
        "dropped_empty": "Dropped {:,} of the {} pairs for an empty side.",
        "dropped_too_long": "Dropped {:,} of the {} pairs as longer than {:,} tokens.",
        "cut_too_long": "Cut {:,} of the {} pairs at {:,} tokens. BLEU still uses all the text.",
    }
    for key, notice in notices.items():
        if totals[key]:
            log.warning(notice.format(totals[key], split, max_tokens))
