"""Translating sentences with a model, on all of its devices, and scoring the result."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from sacrebleu.metrics import BLEU, CHRF

from tfmgpu.data import EOS_ID, PAD_ID, Vocabulary
from tfmgpu.errors import Error
from tfmgpu.hparams import HParams
from tfmgpu.log import log
from tfmgpu.models import common_hparams
from tfmgpu.models.search import beam_search

_DECODE_HPARAMS: dict[str, tuple[Any, str]] = {
    "beam_size": (4, "Hypotheses kept for each sentence; 1 is greedy."),
    "alpha": (0.6, "Strength of the length penalty; more favours longer output."),
    "extra_length": (100, "Most tokens that an output may have beyond its input's."),
    "batch_size": (64, "Most sentences that a device takes at a time."),
    "max_input_size": (0, "Longer inputs are cut, aloud; 0 is max_length, or 256 if more."),
}
_MAX_BEAM_SIZE = 256
_TOKENS_A_SENTENCE = 48  # Batches of longer sentences shrink, to bound their memory.


def decode_settings(overrides: str | dict[str, Any] | None = None) -> HParams:
    """Return the decoding hparams with `overrides` applied and checked."""
    settings = common_hparams.declare(HParams(), _DECODE_HPARAMS).update(overrides)
    common_hparams.require_ints(settings, ("beam_size", "batch_size"), 1)
    common_hparams.require_ints(settings, ("extra_length", "max_input_size"), 0)
    common_hparams.require_range(settings, ["alpha"])
    if settings.beam_size > _MAX_BEAM_SIZE:
        raise Error(f"beam_size can be at most {_MAX_BEAM_SIZE}, got {settings.beam_size}.")
    return settings


class Translator:
    """Beam search with fixed settings, traced once for any input."""

    def __init__(
        self,
        model: keras.Model,
        encoders: dict[str, Vocabulary],
        max_length: int,
        settings: HParams,
    ) -> None:
        self._model, self._encoders, self._settings = model, encoders, settings
        self._max_tokens = settings.max_input_size or max(max_length, 256)
        self._strategy = model.distribute_strategy
        self._devices = self._strategy.num_replicas_in_sync
        signature = [tf.TensorSpec([None, None], tf.int32)] * self._devices
        self._search = tf.function(self._search_on_devices, signature, autograph=False)

    def translate(self, sentences: Sequence[str], first_line: int = 1) -> list[str]:
        """Return one line of text for each sentence; a blank one stays blank."""
        encoded = {
            index: self._encode(sentence.strip(), first_line + index)
            for index, sentence in enumerate(sentences)
            if sentence.strip()
        }
        translations = [""] * len(sentences)
        for batch in self._batches(encoded):
            # Dealt like cards, so that every device has the same lengths to do.
            shares = [batch[device :: self._devices] for device in range(self._devices)]
            try:
                results = self._search(*(_padded([encoded[i] for i in share]) for share in shares))
            except tf.errors.ResourceExhaustedError as error:
                raise Error(
                    f"Out of memory when translating {len(shares[0])} sentences of up to "
                    f"{len(encoded[batch[0]])} tokens on a device. Try a smaller beam, or "
                    f"--decode_hparams=batch_size={max(len(shares[0]) // 2, 1)}."
                ) from error
            for share, ids in zip(shares, results, strict=True):
                for index, row in zip(share, ids.numpy().tolist(), strict=False):
                    text = self._encoders["targets"].decode(row)
                    translations[index] = " ".join(text.splitlines()).strip()
        return translations

    def _encode(self, sentence: str, line: int) -> list[int]:
        ids = self._encoders["inputs"].encode(sentence)
        if len(ids) > self._max_tokens:
            log.warning(
                f"Line {line:,} is too long, so only its first {self._max_tokens:,} tokens are "
                "translated. Put one sentence on a line, or raise max_input_size in "
                "--decode_hparams."
            )
        return [*ids[: self._max_tokens], EOS_ID]

    def _batches(self, encoded: dict[int, list[int]]) -> Iterator[list[int]]:
        order = sorted(encoded, key=lambda index: -len(encoded[index]))
        start = 0
        while start < len(order):
            shrink = min(1.0, _TOKENS_A_SENTENCE / len(encoded[order[start]]))
            size = max(1, int(self._settings.batch_size * shrink)) * self._devices
            yield order[start : start + size]
            start += size

    def _search_on_devices(self, *shares: tf.Tensor) -> tuple[tf.Tensor, ...]:
        def search(inputs: tf.Tensor) -> tf.Tensor:
            names = ("beam_size", "alpha", "extra_length")
            return beam_search(self._model, inputs, **{n: self._settings.get(n) for n in names})[0]

        inputs = self._strategy.experimental_distribute_values_from_function(
            lambda context: shares[context.replica_id_in_sync_group]
        )
        outputs = self._strategy.run(tf.autograph.experimental.do_not_convert(search), (inputs,))
        return self._strategy.experimental_local_results(outputs)


def _padded(sentences: list[list[int]]) -> np.ndarray:
    sentences = sentences or [[EOS_ID]]  # A device with nothing to do gets a stand-in.
    ids = np.full((len(sentences), max(map(len, sentences))), PAD_ID, np.int32)
    for row, sentence in zip(ids, sentences, strict=True):
        row[: len(sentence)] = sentence
    return ids


def translation_scores(translations: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    """Return sacreBLEU's corpus BLEU and chrF, with its defaults."""
    bleu = BLEU(force=True)  # Only silences the warning about text that is already tokenised.
    return {
        "bleu": bleu.corpus_score(translations, [references]).score,
        "chrf": CHRF().corpus_score(translations, [references]).score,
        "bleu_signature": str(bleu.get_signature()),
    }
