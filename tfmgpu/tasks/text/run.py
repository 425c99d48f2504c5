"""A trained translator."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tfmgpu.data import Text2TextProblem, Vocabulary, load_vocabulary, read_parallel
from tfmgpu.data.text import evaluation_batches
from tfmgpu.errors import Error
from tfmgpu.files import PathLike
from tfmgpu.log import log
from tfmgpu.tasks.text import translation
from tfmgpu.tasks.text.decode_hparams import decode_settings
from tfmgpu.tasks.text.scores import Scorer, without_bpe
from tfmgpu.training.config import RunConfig
from tfmgpu.training.folder import RunFolder
from tfmgpu.training.run import Run

DecodeHParams = str | dict[str, Any] | None


class TextRun(Run[Text2TextProblem]):
    """A run that turns text into text."""

    def __init__(self, folder: RunFolder, config: RunConfig, model: keras.Model) -> None:
        super().__init__(folder, config, model)
        self.encoders = read_encoders(folder, config)
        self._translators: dict[tuple[str, int], translation.Translator] = {}

    def predict(self, inputs: Iterable[str] | str, decode_hparams: DecodeHParams = None) -> Any:
        """Translate sentences to a list, one for each; or one string to a string."""
        if isinstance(inputs, str):
            return self.predict([inputs], decode_hparams)[0]
        return next(self.predict_chunks([list(inputs)], decode_hparams))

    def predict_chunks(
        self, chunks: Iterable[Sequence[str]], decode_hparams: DecodeHParams = None
    ) -> Iterator[list[str]]:
        """Translate a stream that comes in lists of sentences, yielding a list for each."""
        translator, line = self.translator(decode_hparams), 1
        for chunk in chunks:
            for sentence in chunk:
                if not isinstance(sentence, str):
                    raise Error(
                        f"This run translates text, but got {sentence!r:.80}. Give strings."
                    )
            yield translator.translate(chunk, line)
            line += len(chunk)

    def hypotheses(
        self, sentences: Sequence[str], decode_hparams: DecodeHParams = None
    ) -> list[list[translation.Hypothesis]]:
        """Return up to `beam_size` of `(text, score)` for each sentence, the best first."""
        return self.translator(decode_hparams, all_beams=True).search(sentences)

    def score(self, pairs: Iterable[tuple[str, str]]) -> list[float]:
        """Return the loss of each `(source, target)`: its mean cross-entropy for a target token."""
        return translation.pair_losses(self.model, self.encoders, pairs)

    def evaluate(
        self,
        test: PathLike | Sequence[PathLike] | None = None,
        decode_hparams: DecodeHParams = None,
        *,
        encoding: str | None = None,
        bleu_tokenizer: str | None = None,
    ) -> dict[str, Any]:
        """Return `loss`, `accuracy`, `bleu` and `chrf`.

        Args:
            test: A source and a reference file, or one file of pairs. The default is the test
                split, else its dev split.
            decode_hparams: Changes to the search, such as "beam_size=5".
            encoding: The files' encoding, where it cannot be told from their content.
            bleu_tokenizer: sacreBLEU's 13a, intl, char, zh, or none. The default suits the
                script of the references.
        """
        if test is None:
            return self.evaluate_split(*self.held_out(), decode_hparams, bleu_tokenizer)
        pairs = _read_test(test, encoding)
        replicas = self.model.distribute_strategy.num_replicas_in_sync
        batches = evaluation_batches(pairs, self.encoders, self.hparams, num_replicas=replicas)
        return self._scores(pairs, batches, decode_hparams, bleu_tokenizer)

    def evaluate_split(
        self,
        problem: Text2TextProblem,
        split: str,
        data_dir: Path,
        decode_hparams: DecodeHParams,
        bleu_tokenizer: str | None = None,
    ) -> dict[str, Any]:
        """Return what `evaluate` does, for a split of any problem with this vocabulary."""
        pairs = list(problem.text_pairs(split, data_dir))
        batches = self.batches(problem, split, data_dir)
        return self._scores(pairs, batches, decode_hparams, bleu_tokenizer)

    def _scores(
        self,
        pairs: list[tuple[str, str]],
        batches: tf.data.Dataset,
        decode_hparams: DecodeHParams,
        bleu_tokenizer: str | None,
    ) -> dict[str, Any]:
        translator = self.translator(decode_hparams)
        sources, references = zip(*pairs, strict=True)
        if translator.removes_bpe:
            references = tuple(map(without_bpe, references))
        elif any("@@ " in reference for reference in references):
            log.warning(
                "The references are in pieces that end in @@, so BLEU counts pieces. To count "
                "words, add --decode_hparams=remove_bpe=true."
            )
        scorer = Scorer(references, bleu_tokenizer)
        return {
            **self.weighted_means(batches),
            **scorer(translator.translate(sources)),
            "examples": len(pairs),
        }

    def example_batch(self) -> Any:
        return next(iter(evaluation_batches([("", "")], self.encoders, self.hparams)))

    def is_compatible(self, problem: Text2TextProblem, data_dir: Path) -> bool:
        return problem.vocabularies(data_dir) == self.encoders

    def translator(
        self, decode_hparams: DecodeHParams, all_beams: bool = False
    ) -> translation.Translator:
        """Return the search with these settings, which is traced once."""
        settings = decode_settings(decode_hparams)
        wanted = settings.beam_size if all_beams else 1
        if (key := (settings.to_json(), wanted)) not in self._translators:
            self._translators[key] = translation.Translator(
                self.model, self.encoders, self.hparams.max_length, settings, wanted
            )
        return self._translators[key]


def read_encoders(folder: RunFolder, config: RunConfig) -> dict[str, Vocabulary]:
    return {side: load_vocabulary(folder.path, entry) for side, entry in config.assets.items()}


def _read_test(test: Any, encoding: str | None) -> list[tuple[str, str]]:
    paths = list(test) if isinstance(test, list | tuple) else [test]
    if len(paths) not in (1, 2):
        raise Error(
            f"--test takes a source and a reference file, or one file of pairs; got {len(paths)}."
        )
    pairs = list(filter(any, read_parallel(*paths, encoding=encoding)))
    if not pairs:
        raise Error(f"--test {paths[0]} holds no sentences. Give a file with one on each line.")
    return pairs
