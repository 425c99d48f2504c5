"""Problems whose inputs and targets are both text."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfmgpu.data.problem import SPLITS, Problem, require_shards
from tfmgpu.data.share import WHOLE, Share
from tfmgpu.data.text import batches, datagen
from tfmgpu.data.text.corpus import Corpus, Pair
from tfmgpu.data.text.examples import read_classes
from tfmgpu.data.text.recipe import VocabularyRecipe, read_tokens
from tfmgpu.data.text.vocabulary import MAX_TOKENS, UNKNOWN_TOKEN, Vocabulary, load_vocabulary
from tfmgpu.errors import Error, require_int, unknown_name
from tfmgpu.files import PathLike, make_folder
from tfmgpu.hparams import HParams
from tfmgpu.log import log

_SIDES = ("inputs", "targets")
_VOCAB_TYPES = ("subword", "token")
_SAMPLE_SEED = 429459  # tensor2tensor's.
_DEV_FRACTION, _MAX_DEV_PAIRS = 0.05, 2000
_UNSUPPORTED = {
    "generate_encoded_samples": None,
    "has_inputs": True,
    "inputs_prefix": "",
    "packed_length": None,
    "targets_prefix": "",
}


@dataclass(frozen=True)
class TextSpec:
    """What a model must know of a text problem."""

    input_vocab_size: int
    target_vocab_size: int
    shared_vocab: bool  # Whether an id means the same on both sides.


class Text2TextProblem(Problem):
    """Text in, text out. Implement `generate_samples`; docs/problems.md has the attributes."""

    kind = "text"
    default_model = "transformer"
    data_options: tuple[str, ...] = ("dev_fraction", "vocab_size", "vocab_type", "num_shards")

    is_generate_per_split: bool = False
    dataset_splits: Sequence[Mapping[str, Any]] = (
        {"split": "train", "shards": 100},
        {"split": "eval", "shards": 1},
    )
    vocab_type: str = "subword"
    approx_vocab_size: int | None = 32768
    vocab_filename: str | None = None
    oov_token: str | None = None
    additional_reserved_tokens: Sequence[str] = ()
    max_samples_for_vocab: int | None = None
    use_vocab_from_other_problem: "Text2TextProblem | None" = None
    max_tokens: int = MAX_TOKENS

    _given_vocabularies: dict[str, Vocabulary] | None = None

    def generate_samples(
        self, data_dir: str, tmp_dir: str, dataset_split: str
    ) -> Iterable[Mapping[str, str]]:
        """Yield `{"inputs": text, "targets": text}` for each pair."""
        raise self._missing("generate_samples(data_dir, tmp_dir, dataset_split)")

    def generate_text_for_vocab(self, data_dir: str, tmp_dir: str) -> Iterable[str] | None:
        """Yield the text to learn the vocabulary from. None means the training pairs."""
        return None

    def check_options(self, options: dict[str, Any]) -> dict[str, Any]:
        if "vocab_size" in options:
            require_int("--vocab_size", options["vocab_size"])
        if options.get("vocab_type", "subword") not in _VOCAB_TYPES:
            raise unknown_name("--vocab_type", options["vocab_type"], _VOCAB_TYPES)
        return super().check_options(options)

    def use_vocabularies(self, encoders: Mapping[str, Vocabulary]) -> None:
        """Make `generate_data` use these, under "inputs" and "targets", and learn none."""
        self._given_vocabularies = {side: encoders[side] for side in _SIDES}

    def generate_data(self, data_dir: PathLike, tmp_dir: PathLike | None = None) -> dict[str, Any]:
        """Write the vocabulary and the shards, unless they are up to date. Returns a summary."""
        folder, shards = self._folder(data_dir), self._shards()
        self._refuse_unsupported_members()
        with folder.locked() as scratch, closing(Corpus(scratch)) as corpus:
            folders = str(folder.path), str(make_folder(tmp_dir or folder.path))
            with _seeded():
                for split in shards if self.is_generate_per_split else ["train"]:
                    corpus.add(split, self._pairs(*folders, split))
                recipe = self._recipe(*folders)
            if not corpus.splits["train"]:
                raise Error(
                    f"The problem {self.name} has no training pair with text on both sides. "
                    "Check its training data."
                )
            held_out = self._sizes_to_hold_out(corpus)
            settings = [shards, held_out, self.max_tokens]
            fingerprint = datagen.fingerprint_of([corpus.sha256, recipe.identity(), settings])
            if not folder.is_current(fingerprint):
                for split, count in held_out.items():
                    _hold_out(corpus, split, count)
                with _seeded():
                    encoders = recipe.encoders(corpus)
                datagen.write_data(folder, fingerprint, corpus, encoders, shards, self.max_tokens)
            return self.summary(data_dir)

    def feature_encoders(self, data_dir: PathLike) -> dict[str, Vocabulary]:
        """Return the vocabularies of the generated data, under "inputs" and "targets"."""
        folder = self._folder(data_dir)
        descriptions = folder.manifest()["vocabularies"]
        return {side: load_vocabulary(folder.path, descriptions[side]) for side in _SIDES}

    def get_or_create_vocab(
        self, data_dir: PathLike, tmp_dir: PathLike | None = None, force_get: bool = False
    ) -> Vocabulary:
        """Return the vocabulary, generating the data first if there is none, unless `force_get`."""
        if not (force_get or self._folder(data_dir).exists()):
            self.generate_data(data_dir, tmp_dir)
        return self.feature_encoders(data_dir)["targets"]

    def save_assets(self, data_dir: PathLike, folder: Path) -> dict[str, Any]:
        return {side: vocab.save(folder) for side, vocab in self.feature_encoders(data_dir).items()}

    def spec(self, data_dir: PathLike) -> TextSpec:
        inputs, targets = map(self.feature_encoders(data_dir).__getitem__, _SIDES)
        return TextSpec(inputs.vocab_size, targets.vocab_size, inputs == targets)

    def text_pairs(self, split: str, data_dir: PathLike) -> Iterator[Pair]:
        """Yield the sources and references of "eval" or "test", exactly as they were given."""
        if split == "train":
            raise Error('The training text is not stored. Ask for the split "eval" or "test".')
        return datagen.read_text(self._folder_with(split, data_dir), split)

    def dataset(
        self,
        split: str,
        data_dir: PathLike,
        hparams: HParams,
        *,
        num_replicas: int | None = None,
        start_step: int = 0,
        seed: int = 0,
        share: Share = WHOLE,
    ) -> tf.data.Dataset:
        folder, size = self._folder_with(split, data_dir), batches.batch_size(hparams, num_replicas)
        if split == "train":
            return batches.training_dataset(folder, size, start_step, seed, share)
        return batches.evaluation_dataset(folder, split, size, start_step)

    def steps_per_epoch(
        self, data_dir: PathLike, hparams: HParams, *, num_replicas: int | None = None
    ) -> float:
        size = batches.batch_size(hparams, num_replicas)
        return float(batches.plan_training(self._folder(data_dir), size).steps_per_epoch)

    def rows_per_device(self, data_dir: PathLike, hparams: HParams) -> int | None:
        """Return the rows of the widest kind that fit in `batch_size` tokens.

        Unpacked batches have more rows the shorter their pairs, so they get None unless
        `global_batch_size` can make a device's share too large.
        """
        size = batches.batch_size(hparams, 1)
        if not size.packed and size.in_all <= size.per_device:
            return None
        return size.per_device // max(batches.plan_training(self._folder(data_dir), size).widths)

    def share_longer_than(self, length: int, data_dir: PathLike) -> float:
        """Return the share of the training pairs that `max_length=length` would drop."""
        classes = read_classes(self._folder(data_dir))
        return float(np.average(classes[:, :2].max(axis=1) > length, weights=classes[:, 2]))

    def count(self, batch: Any) -> dict[str, tf.Tensor]:
        """Return a batch's "examples" and "tokens": target tokens with EOS, without padding."""
        return batches.count_batch(batch)

    def _refuse_unsupported_members(self) -> None:
        """Ignoring one of these members of tensor2tensor's would silently give other data."""
        unsupported = [n for n, usual in _UNSUPPORTED.items() if getattr(self, n, usual) != usual]
        if type(self).feature_encoders is not Text2TextProblem.feature_encoders:
            unsupported.append("feature_encoders")
        if unsupported:
            raise Error(
                f"The problem {self.name} sets {unsupported[0]}, which tfmgpu does not support. "
                "Remove it, and yield the text as it is to be encoded from generate_samples."
            )

    def _pairs(self, data_dir: str, tmp_dir: str, split: str) -> Iterator[Pair]:
        for sample in self.generate_samples(data_dir, tmp_dir, split) or ():
            source, target = map(sample.get, _SIDES) if isinstance(sample, Mapping) else (0, 0)
            if not (isinstance(source, str) and isinstance(target, str)):
                raise Error(
                    f"generate_samples of {self.name} yielded {sample!r:.200}. "
                    'Make it yield {"inputs": text, "targets": text}.'
                )
            yield source, target

    def _declared_shards(self) -> dict[str, int]:
        declared = {"train": 1} | {entry["split"]: entry["shards"] for entry in self.dataset_splits}
        for split, count in declared.items():
            if split not in SPLITS:
                raise unknown_name("split in dataset_splits", split, SPLITS)
            require_shards("The shards in dataset_splits", count)
        return declared

    def _shards(self) -> dict[str, int]:
        shards = self._declared_shards()
        return shards | {"train": int(self.options.get("num_shards", shards["train"]))}

    def _sizes_to_hold_out(self, corpus: Corpus) -> dict[str, int]:
        """Say how many training pairs go to each split that has none of its own."""
        pairs, declared = len(corpus.splits["train"]), self._declared_shards()
        sizes = {}
        if not self.is_generate_per_split:  # As in tensor2tensor, the shards give the ratio.
            total = sum(declared.values())
            sizes = {split: pairs * n / total for split, n in declared.items() if split != "train"}
        elif "eval" in declared and not corpus.splits.get("eval"):
            sizes["eval"] = min(pairs * _DEV_FRACTION, _MAX_DEV_PAIRS)
        if "dev_fraction" in self.options:
            if corpus.splits.get("eval"):
                raise Error(
                    f"The problem {self.name} has its own dev data, so it cannot use "
                    "--dev_fraction. Leave the flag out."
                )
            sizes["eval"] = pairs * self.options["dev_fraction"]
        return {split: max(1, round(size)) for split, size in sizes.items()}

    def _recipe(self, data_dir: str, tmp_dir: str) -> VocabularyRecipe:
        if self._given_vocabularies:
            return VocabularyRecipe(given=self._given_vocabularies)
        if other := self.use_vocab_from_other_problem:
            self._refuse_vocabulary_flags(f"the problem {other.name}", "vocab_size", "vocab_type")
            return VocabularyRecipe(
                given=dict.fromkeys(_SIDES, other.get_or_create_vocab(data_dir, tmp_dir))
            )
        kind = self.options.get("vocab_type", self.vocab_type)
        if kind not in (*_VOCAB_TYPES, "subwords", "tokens"):  # The last two are tensor2tensor's.
            raise unknown_name("vocab_type", kind, _VOCAB_TYPES)
        kind, unknown = kind.removesuffix("s"), self.oov_token or UNKNOWN_TOKEN
        path = Path(data_dir, self.vocab_filename or f"vocab.{self.dataset_filename()}.tokens")
        if kind == "token" and (self.vocab_filename or path.exists()):
            self._refuse_vocabulary_flags(str(path), "vocab_size")
            return VocabularyRecipe(given=dict.fromkeys(_SIDES, read_tokens(path, unknown)))
        if self.vocab_filename and path.exists():
            raise Error(
                f'The vocabulary {path} can be used only with vocab_type "token". '
                "Set that, or leave vocab_filename unset to learn subwords."
            )
        return VocabularyRecipe(
            kind=kind,
            size=self.options.get("vocab_size", self.approx_vocab_size),
            reserved=tuple(self.additional_reserved_tokens),
            unknown=unknown,
            max_samples=self.max_samples_for_vocab,
            own_text=lambda: self.generate_text_for_vocab(data_dir, tmp_dir),
        )

    def _refuse_vocabulary_flags(self, origin: str, *flags: str) -> None:
        for flag in flags:
            if flag in self.options:
                raise Error(
                    f"The problem {self.name} takes its vocabulary from {origin}, so it cannot "
                    f"use --{flag}. Leave the flag out."
                )


def _hold_out(corpus: Corpus, split: str, count: int) -> None:
    held = corpus.hold_out(split, count)
    if held:
        log.info(f"Holding out {held:,} of the training pairs as the {split} split.")
    else:
        log.warning(f"All training pairs have one source, so none can be held out for {split}.")


@contextmanager
def _seeded() -> Iterator[None]:
    """Make generators that draw random numbers repeat themselves, unseen by the caller."""
    states = random.getstate(), np.random.get_state()
    random.seed(_SAMPLE_SEED)
    np.random.seed(_SAMPLE_SEED)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
