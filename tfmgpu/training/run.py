"""A trained run, opened for use."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras

from tfmgpu import registry
from tfmgpu.data import Text2TextProblem, TextSpec, read_parallel
from tfmgpu.data.text import evaluation_batches
from tfmgpu.distribute import LayerSplitStrategy
from tfmgpu.errors import Error
from tfmgpu.files import PathLike
from tfmgpu.hparams import HParams
from tfmgpu.log import log
from tfmgpu.models.build import compile_model, make_model
from tfmgpu.training import translation
from tfmgpu.training.folder import Record, RunFolder
from tfmgpu.training.metrics import read_metrics
from tfmgpu.training.strategies import make_strategy

DecodeHParams = str | dict[str, Any] | None


def load(
    output_dir: PathLike,
    checkpoint: str | int | None = None,
    *,
    usr_dir: PathLike | None = None,
    devices: int | Sequence[str] | None = None,
    strategy: str | None = None,
) -> "Run":
    """Open a run. Nothing in its folder is executed.

    Args:
        output_dir: The run's folder.
        checkpoint: "best", "latest" or a step. The default is the weights in `model.keras`.
        usr_dir: A folder to import first, for a run of your own model.
        devices: A count or names, as for `MirroredStrategy`. The default is all.
        strategy: "mirrored" or "layer_split". By default layers are split if they were in
            training, since the model may not fit on one device.
    """
    if usr_dir is not None:
        registry.import_usr_dir(usr_dir)
    folder = RunFolder(output_dir)
    record = folder.read_record()
    require_registered("model", record, registry.list_models())
    hparams = HParams(**record.hparams)
    strategy = strategy or ("layer_split" if record.strategy == "layer_split" else "mirrored")
    with make_strategy(strategy, devices, {}).scope():
        model = make_model(record.model, TextSpec(**record.spec), hparams)
        if checkpoint is None:
            folder.read_model(model)
        else:
            folder.checkpoints.choose(checkpoint).restore_weights(model)
        compile_model(model, hparams)
    return Run(folder, record, model)


def require_registered(kind: str, record: Record, known: list[str]) -> None:
    """Refuse a run whose own "model" or "problem" has not been imported."""
    if getattr(record, kind) not in known:
        raise Error(
            f"This run needs the {kind} {getattr(record, kind)!r}, which is not registered. Pass "
            f"--usr_dir={record.usr_dir or 'FOLDER'} if you trust that code, or import the module "
            "that registers it."
        )


class Run:
    """A trained model with its vocabularies. `tfmgpu.load` and `tfmgpu.train` return one.

    Attributes:
        model: The compiled Keras model.
        hparams: The hparams that it was trained with.
        output_dir: The run's folder.
    """

    def __init__(self, folder: RunFolder, record: Record, model: keras.Model) -> None:
        self.model = model
        self.hparams = HParams(**record.hparams)
        self.output_dir: Path = folder.path
        self._folder, self._record = folder, record
        self._encoders = folder.read_encoders(record)
        if isinstance(model.distribute_strategy, LayerSplitStrategy):
            # Beam search calls the layers itself, so nothing else would move them off the host.
            batches = evaluation_batches([("", "")], self._encoders, self.hparams)
            model.distribute_strategy.prepare(model, next(iter(batches)))
        self._translators: dict[str, translation.Translator] = {}

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`."""
        return read_metrics(self._folder.metrics_file)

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

    def evaluate(
        self,
        test: PathLike | Sequence[PathLike] | None = None,
        decode_hparams: DecodeHParams = None,
        *,
        encoding: str | None = None,
    ) -> dict[str, Any]:
        """Return `loss`, `accuracy`, `bleu` and `chrf`.

        Args:
            test: A source and a reference file, or one TSV. The default is the problem's test
                split, else its dev split.
            decode_hparams: Changes to the search, such as "beam_size=5".
            encoding: The files' encoding, where it cannot be told from their content.
        """
        translator = self._translator(decode_hparams)
        replicas = self.model.distribute_strategy.num_replicas_in_sync
        if test is None:
            problem, data_dir = self._problem()
            split = "test" if problem.has_split("test", data_dir) else "eval"
            log.info("Evaluating on the %s split.", "dev" if split == "eval" else split)
            pairs = list(problem.text_pairs(split, data_dir))
            batches = problem.dataset(split, data_dir, self.hparams, num_replicas=replicas)
        else:
            pairs = _read_test(test, encoding)
            batches = evaluation_batches(pairs, self._encoders, self.hparams, num_replicas=replicas)
        sources, references = zip(*pairs, strict=True)
        return {
            **translation.mean_over_tokens(self.model, batches),
            **translation.translation_scores(translator.translate(sources), references),
            "examples": len(pairs),
        }

    def _translator(self, decode_hparams: DecodeHParams) -> translation.Translator:
        settings = translation.decode_settings(decode_hparams)
        if (key := settings.to_json()) not in self._translators:
            self._translators[key] = translation.Translator(
                self.model, self._encoders, self.hparams.max_length, settings
            )
        return self._translators[key]

    def _problem(self) -> tuple[Text2TextProblem, Path]:
        require_registered("problem", self._record, registry.list_problems())
        problem = registry.problem(self._record.problem).configure(**self._record.problem_options)
        data_dir = self._folder.path / self._record.data_dir
        if not problem.has_split("eval", data_dir) or (
            problem.feature_encoders(data_dir) != self._encoders
        ):
            raise Error(
                f"This run's dev data is not in {data_dir}, or has been replaced. "
                "Name the files to score with --test."
            )
        return problem, data_dir


def _read_test(test: Any, encoding: str | None) -> list[tuple[str, str]]:
    paths = list(test) if isinstance(test, list | tuple) else [test]
    if len(paths) not in (1, 2):
        raise Error(f"--test takes a source and a reference file, or one TSV; got {len(paths)}.")
    pairs = list(filter(any, read_parallel(*paths, encoding=encoding)))
    if not pairs:
        raise Error(f"--test {paths[0]} holds no sentences. Give a file with one on each line.")
    return pairs
