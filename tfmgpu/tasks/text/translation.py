"""Translating sentences with a model, on all of its devices."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfmgpu.data import EOS_ID, PAD_ID, Vocabulary
from tfmgpu.data.text.vocabulary import MAX_TOKENS
from tfmgpu.errors import Error
from tfmgpu.hparams import HParams
from tfmgpu.log import log
from tfmgpu.models.losses import smoothed_cross_entropy
from tfmgpu.models.search import NO_HYPOTHESIS, beam_search
from tfmgpu.tasks.text import decode_hparams
from tfmgpu.tasks.text.scores import without_bpe

_Examples = dict[int, list[list[int]]]  # The ids of each side, under any key.
_PAIRS_AT_ONCE = 32
_TOKENS_A_SENTENCE = 48  # Batches of longer sentences shrink, to bound their memory.


class Hypothesis(NamedTuple):
    """A translation, with its log-probability over the length penalty."""

    text: str
    score: float


class Translator:
    """Beam search with fixed settings, traced once for any input."""

    def __init__(
        self,
        model: keras.Model,
        encoders: dict[str, Vocabulary],
        max_length: int,
        settings: HParams,
        wanted: int = 1,
    ) -> None:
        self._encoders, self._batch_size = encoders, settings.batch_size
        self._max_tokens = decode_hparams.longest_input(settings, max_length)
        self.removes_bpe = settings.remove_bpe
        options = decode_hparams.search_options(settings)
        self._search = _OnDevices(model, lambda x: beam_search(model, x, wanted, **options), 1)

    def translate(self, sentences: Sequence[str], first_line: int = 1) -> list[str]:
        """Return one line of text for each sentence; a blank one stays blank."""
        return [found[0].text if found else "" for found in self.search(sentences, first_line)]

    def search(self, sentences: Sequence[str], first_line: int = 1) -> list[list[Hypothesis]]:
        """Return each sentence's best hypotheses, the best first; a blank one has none."""
        encoded = {
            index: [self._encode(sentence.strip(), first_line + index)]
            for index, sentence in enumerate(sentences)
            if sentence.strip()
        }
        found: list[list[Hypothesis]] = [[] for _ in sentences]
        for index, (rows, scores) in self._search(encoded, self._batch_size):
            found[index] = [
                Hypothesis(self._decode(ids), s)
                for ids, s in zip(rows, scores, strict=True)
                if s > NO_HYPOTHESIS
            ]
        return found

    def _decode(self, ids: list[int]) -> str:
        text = " ".join(self._encoders["targets"].decode(ids).splitlines()).strip()
        return without_bpe(text) if self.removes_bpe else text

    def _encode(self, sentence: str, line: int) -> list[int]:
        try:
            ids = self._encoders["inputs"].encode(sentence)
        except Error as error:
            raise Error(f"Line {line:,}: {error}") from error
        if len(ids) > self._max_tokens:
            log.warning(
                f"Line {line:,} is too long, so only its first {self._max_tokens:,} tokens are "
                "translated. Put one sentence on a line, or raise max_input_size in "
                "--decode_hparams."
            )
        return [*ids[: self._max_tokens], EOS_ID]


def pair_losses(
    model: keras.Model, encoders: dict[str, Vocabulary], pairs: Iterable[tuple[str, str]]
) -> list[float]:
    """Return each pair's cross-entropy, without label smoothing, as a mean over its target."""

    def losses(inputs: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor]:
        real = targets != PAD_ID
        shifted = tf.pad(targets[:, :-1], [[0, 0], [1, 0]], constant_values=EOS_ID)
        x = {"inputs": inputs, "decoder_inputs": tf.where(real, shifted, PAD_ID)}
        each = smoothed_cross_entropy(targets, model(x, training=False), 0.0)
        weights = tf.cast(real, tf.float32)
        return (tf.reduce_sum(each * weights, 1) / tf.reduce_sum(weights, 1),)

    encoded = {}
    for index, (source, target) in enumerate(pairs):
        sides = encoders["inputs"].encode(source), encoders["targets"].encode(target)
        if max(map(len, sides)) >= MAX_TOKENS:
            raise Error(f"Pair {index + 1:,} has over {MAX_TOKENS:,} tokens on a side. Split it.")
        encoded[index] = [[*ids, EOS_ID] for ids in sides]
    found = dict(_OnDevices(model, losses, 2)(encoded, _PAIRS_AT_ONCE))
    return [found[index][0] for index in encoded]


class _OnDevices:
    """Runs a function of padded ids on examples, which all of this host's replicas share."""

    def __init__(self, model: keras.Model, function: Callable[..., Any], sides: int) -> None:
        strategy, self._sides = model.distribute_strategy, sides
        devices = strategy.extended.worker_devices
        self._devices = len(devices)
        # A search's small operations leave cores idle, which a second batch can use. On a GPU it
        # would double the memory, and several devices have a batch each already.
        self._batches_at_once = 2 if len(devices) == 1 and "CPU" in devices[0].upper() else 1

        @tf.autograph.experimental.do_not_convert
        def on_replica(*ids: tf.Tensor) -> Any:
            with _loops_without_onednn(model):
                return function(*ids)

        def run(*shares: list[tf.Tensor]) -> Any:
            each = iter(shares)
            ids = strategy.experimental_distribute_values_from_function(lambda _: next(each))
            outputs = strategy.run(on_replica, tuple(ids))
            return strategy.experimental_local_results(outputs)

        signature = [[tf.TensorSpec([None, None], tf.int32)] * sides] * self._devices
        self._run = tf.function(run, signature, autograph=False)

    def __call__(self, examples: _Examples, batch_size: int) -> Iterator[tuple[int, Any]]:
        """Yield each example's key, with its row of each of the function's outputs."""
        lengths = {key: max(map(len, sides)) for key, sides in examples.items()}
        if not lengths:
            return
        traced = self._run.get_concrete_function()  # Here, as a strategy's scope is a thread's own.

        def run(batch: list[int]) -> list[tuple[int, Any]]:
            # Dealt like cards, so that every device has the same lengths to do.
            shares = [batch[device :: self._devices] for device in range(self._devices)]
            arrays = (
                [_padded([examples[key][side] for key in share]) for side in range(self._sides)]
                for share in shares
            )
            try:
                results = traced(*arrays)
            except tf.errors.ResourceExhaustedError as error:
                raise Error(
                    f"Out of memory with {len(shares[0])} sentences of up to "
                    f"{lengths[batch[0]]} tokens on a device. Try a smaller beam, or "
                    f"--decode_hparams=batch_size={max(len(shares[0]) // 2, 1)}."
                ) from error
            found: list[tuple[int, Any]] = []
            for share, outputs in zip(shares, results, strict=True):
                rows = zip(*(output.numpy().tolist() for output in outputs), strict=True)
                found += zip(share, rows, strict=False)
            return found

        with ThreadPoolExecutor(self._batches_at_once) as pool:
            for found in pool.map(run, self._batches(lengths, batch_size)):
                yield from found

    def _batches(self, lengths: dict[int, int], batch_size: int) -> Iterator[list[int]]:
        order = sorted(lengths, key=lambda key: -lengths[key])
        start = 0
        while start < len(order):
            shrink = min(1.0, _TOKENS_A_SENTENCE / lengths[order[start]])
            size = max(1, int(batch_size * shrink)) * self._devices
            yield order[start : start + size]
            start += size


def _loops_without_onednn(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """On one CPU device in float32, trace loops so that they get TensorFlow's own kernels.

    oneDNN generates code for every shape, of which a search has thousands, and TensorFlow keeps
    about 300 MB of it in each inter-op thread. In 16 bits its speed is worth that. A loop that is
    traced for this executor stays one operation, and oneDNN's rewriting does not look inside.
    """
    first, *others = getattr(model.distribute_strategy, "devices", [""])
    if "CPU" in first.upper() and not others and model.compute_dtype == "float32":
        return tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR")
    return contextlib.nullcontext()


def _padded(sentences: list[list[int]]) -> np.ndarray:
    sentences = sentences or [[EOS_ID]]  # A device with nothing to do gets a stand-in.
    ids = np.full((len(sentences), max(map(len, sentences))), PAD_ID, np.int32)
    for row, sentence in zip(ids, sentences, strict=True):
        row[: len(sentence)] = sentence
    return ids
