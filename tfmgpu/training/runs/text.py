"""A trained translator."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras

from tfmgpu.data import Text2TextProblem, Vocabulary, load_vocabulary, read_parallel
from tfmgpu.data.text import evaluation_batches
from tfmgpu.errors import Error
from tfmgpu.files import PathLike
from tfmgpu.log import log
from tfmgpu.training.folder import Record, RunFolder
from tfmgpu.training.runs import translation
from tfmgpu.training.runs.base import Run
from tfmgpu.training.runs.decode_hparams import decode_settings
from tfmgpu.training.runs.text_scores import Scorer, without_bpe

DecodeHParams = str | dict[str, Any] | None

# Dev BLEU is a quick sign of progress; `evaluate` gives the real figure.
_BLEU_SENTENCES = 500
_SAMPLES = 10
_BLEU_SEARCH = "beam_size=1,extra_length=30,batch_size=128"


class TextRun(Run):
    """A run that turns text into text."""

    def __init__(self, folder: RunFolder, record: Record, model: keras.Model) -> None:
        super().__init__(folder, record, model)
        self._encoders = _read_encoders(folder, record)
        self._translators: dict[tuple[str, int], translation.Translator] = {}
        self._samples: list[dict[str, str]] = []
        self._dev_scorer: Scorer | None = None

    def predict(self, inputs: Iterable[str] | str, decode_hparams: DecodeHParams = None) -> Any:
        """Translate sentences to a list, one for each; or one string to a string."""
        if isinstance(inputs, str):
            return self.predict([inputs], decode_hparams)[0]
        return next(self.predict_chunks([list(inputs)], decode_hparams))

    def predict_chunks(
        self, chunks: Iterable[Sequence[str]], decode_hparams: DecodeHParams = None
    ) -> Iterator[list[str]]:
        """Translate a stream that comes in lists of sentences, yielding a list for each."""
        translator, line = self._translator(decode_hparams), 1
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
        return self._translator(decode_hparams, all_beams=True).search(sentences)

    def score(self, pairs: Iterable[tuple[str, str]]) -> list[float]:
        """Return the loss of each `(source, target)`: its mean cross-entropy for a target token."""
        return translation.pair_losses(self.model, self._encoders, pairs)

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
            return self._evaluate_split(*self._held_out(), decode_hparams, bleu_tokenizer)
        pairs = _read_test(test, encoding)
        replicas = self.model.distribute_strategy.num_replicas_in_sync
        batches = evaluation_batches(pairs, self._encoders, self.hparams, num_replicas=replicas)
        return self._scores(pairs, batches, decode_hparams, bleu_tokenizer)

    def _evaluate_split(
        self,
        problem: Text2TextProblem,
        split: str,
        data_dir: Path,
        decode_hparams: DecodeHParams,
        bleu_tokenizer: str | None = None,
    ) -> dict[str, Any]:
        pairs = list(problem.text_pairs(split, data_dir))
        batches = self._batches(problem, split, data_dir)
        return self._scores(pairs, batches, decode_hparams, bleu_tokenizer)

    def _scores(
        self,
        pairs: list[tuple[str, str]],
        batches: Any,
        decode_hparams: DecodeHParams,
        bleu_tokenizer: str | None,
    ) -> dict[str, Any]:
        translator = self._translator(decode_hparams)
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
            **self._weighted_means(batches),
            **scorer(translator.translate(sources)),
            "examples": len(pairs),
        }

    def _example_batch(self) -> Any:
        return next(iter(evaluation_batches([("", "")], self._encoders, self.hparams)))

    def _dev_scores(self, problem: Text2TextProblem, data_dir: Path) -> dict[str, float]:
        pairs = itertools.islice(problem.text_pairs("eval", data_dir), _BLEU_SENTENCES)
        sources, references = zip(*pairs, strict=True)
        if self._dev_scorer is None:  # The first evaluation.
            self._dev_scorer = Scorer(references)
        # The loss comes before BLEU, as it also makes periodic replicas show their average.
        means = super()._dev_scores(problem, data_dir)
        translations = self._translate_as_team(sources)
        shown = zip(sources[:_SAMPLES], references, translations, strict=False)
        self._samples = [{"source": s, "reference": r, "output": o} for s, r, o in shown]
        scores = self._dev_scorer(translations)
        return means | {"bleu": scores["bleu"], "chrf": scores["chrf"]}

    def _dev_samples(self, problem: Text2TextProblem, data_dir: Path) -> dict[str, Any]:
        return {"translations": self._samples}

    def _translate_as_team(self, sources: Sequence[str]) -> list[str]:
        """In a cluster, let each worker translate a share."""
        translate = self._translator(_BLEU_SEARCH).translate
        team = getattr(self.model.distribute_strategy, "team", None)
        if team is None:
            return translate(sources)
        shares = team.gather(translate(sources[team.rank :: team.size]), "share translations")
        return [shares[n % team.size][n // team.size] for n in range(len(sources))]

    @classmethod
    def _hand_down(cls, origin: RunFolder, problem: Text2TextProblem) -> None:
        for flag in {"vocab_size", "vocab_type"} & set(problem.options):
            log.warning("--%s has no effect: with --init_from, the vocabulary is that run's.", flag)
        problem.use_vocabularies(_read_encoders(origin, origin.read_record()))

    def _suits(self, problem: Text2TextProblem, data_dir: Path) -> bool:
        return problem.vocabularies(data_dir) == self._encoders

    def _translator(
        self, decode_hparams: DecodeHParams, all_beams: bool = False
    ) -> translation.Translator:
        settings = decode_settings(decode_hparams)
        wanted = settings.beam_size if all_beams else 1
        if (key := (settings.to_json(), wanted)) not in self._translators:
            self._translators[key] = translation.Translator(
                self.model, self._encoders, self.hparams.max_length, settings, wanted
            )
        return self._translators[key]


def _read_encoders(folder: RunFolder, record: Record) -> dict[str, Vocabulary]:
    return {side: load_vocabulary(folder.path, entry) for side, entry in record.assets.items()}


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


RUN = TextRun
