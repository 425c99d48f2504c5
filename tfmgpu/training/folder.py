"""A run's folder: its record, its vocabularies and its model file."""

import contextlib
import dataclasses
import os
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import keras

from tfmgpu import files
from tfmgpu.data import Vocabulary, load_vocabulary
from tfmgpu.errors import Error
from tfmgpu.training.checkpoints import Checkpoints

FORMAT_VERSION = 1


@dataclass(kw_only=True)
class Record:
    """What `run.json` holds: all that is needed to build the run's model again."""

    problem: str
    problem_options: dict[str, Any]
    data_dir: str  # Relative if it lies inside the run, so that the run can move.
    data_id: str
    model: str
    hparams_set: str | None
    hparams: dict[str, Any]
    spec: dict[str, Any]
    random_seed: int
    train_steps: int
    cadence: dict[str, int]
    strategy: str
    strategy_options: dict[str, Any]
    init_from: str | None
    usr_dir: str | None  # Only ever quoted in messages, never imported.
    versions: dict[str, str]
    vocabularies: dict[str, Any] = field(default_factory=dict)


class RunFolder:
    """The files of one run. docs/runs.md describes them."""

    def __init__(self, path: files.PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self.record_file = self.path / "run.json"
        self.model_file = self.path / "model.keras"
        self.metrics_file = self.path / "metrics.jsonl"
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    def has_begun(self) -> bool:
        """Say whether the folder holds trained weights, which must not be overwritten."""
        return bool(self.checkpoints.steps()) or self.model_file.exists()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder for one trainer, and sweep up after one that was killed."""
        files.make_folder(self.path)
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise Error(
                f"Another process is training in {self.path}. "
                "Wait for it, or choose another --output_dir."
            ) from None
        try:
            files.remove_unfinished(self.path)
            files.remove_unfinished(self.checkpoints.path)
            yield
        finally:
            lock.release()

    def read_record(self) -> Record:
        if not self.record_file.is_file():
            raise Error(
                f"{self.path} is not a run: it has no run.json. "
                "Give the --output_dir of a `tfmgpu train`, or a new folder to start one."
            )
        try:
            return Record(**files.read_json(self.record_file, FORMAT_VERSION))
        except TypeError as error:
            raise Error(f"{self.record_file} is damaged ({error}). Restore it.") from error

    def write_record(self, record: Record, encoders: dict[str, Vocabulary]) -> None:
        record.vocabularies = {side: vocab.save(self.path) for side, vocab in encoders.items()}
        files.write_json(self.record_file, dataclasses.asdict(record), FORMAT_VERSION)

    def read_encoders(self, record: Record) -> dict[str, Vocabulary]:
        return {side: load_vocabulary(self.path, d) for side, d in record.vocabularies.items()}

    def stored_path(self, path: Path) -> str:
        """Return how the record spells `path`; `self.path / that` gives it back."""
        path = path.expanduser().absolute()
        return os.fspath(path.relative_to(self.path) if path.is_relative_to(self.path) else path)

    def write_model(self, model: keras.Model) -> None:
        try:
            model.get_config()
        except NotImplementedError:
            # A class that takes (spec, hparams) has no config of its own. `load` builds the
            # model from the record and reads only the weights, so it needs none.
            model.get_config = lambda: {"name": model.name}
        with files.replacing(self.model_file) as temporary, _quiet_keras():
            model.save(temporary)

    def read_model(self, model: keras.Model) -> None:
        """Load the weights of `model.keras`, and never its config, which could name code."""
        if not self.model_file.exists():
            raise Error(
                f"{self.path} has no model.keras yet. Wait for training's first checkpoint, "
                "or pass --checkpoint=latest if there is one."
            )
        try:
            with _quiet_keras():
                model.load_weights(self.model_file)
        except (ValueError, OSError, KeyError, zipfile.BadZipFile) as error:
            raise Error(
                f"Cannot load {self.model_file}: it is damaged, or the model's code or sizes have "
                f"changed. If it is damaged, pass --checkpoint=best. ({str(error).splitlines()[0]})"
            ) from error


@contextlib.contextmanager
def _quiet_keras() -> Iterator[None]:
    """Hide Keras's warnings about optimizers and lambdas, neither of which `load` reads."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        yield
