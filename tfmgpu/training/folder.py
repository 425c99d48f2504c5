"""A run's folder: its record, its model file and its checkpoints."""

import contextlib
import dataclasses
import inspect
import os
import typing
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import keras
import tensorflow as tf

from tfmgpu import files, registry
from tfmgpu.distribute import (
    LayerSplitStrategy,
    MultiWorkerPeriodicAveragingStrategy,
    PeriodicAveragingStrategy,
)
from tfmgpu.errors import Error, unknown_name
from tfmgpu.hparams import HParams
from tfmgpu.models.build import make_model
from tfmgpu.models.objectives import Course, objective_for
from tfmgpu.training import model_file
from tfmgpu.training.checkpoints import Checkpoint, Checkpoints
from tfmgpu.training.options import Cadence

FORMAT_VERSION = 2
_STRATEGIES = (LayerSplitStrategy, PeriodicAveragingStrategy, MultiWorkerPeriodicAveragingStrategy)


@dataclass(kw_only=True)
class Record:
    """What `run.json` holds: all that is needed to build the run's model again."""

    problem: str
    kind: str
    problem_options: dict[str, Any]
    data_dir: str  # Relative if it lies inside the run, so that the run can move.
    data_id: str
    model: str
    hparams_set: str | None
    hparams: dict[str, Any]
    spec: dict[str, Any]
    random_seed: int
    train_steps: int = 1
    steps_per_epoch: float = 1.0
    global_batch_size: int = 1
    cadence: dict[str, int] = field(default_factory=dict)
    strategy: str
    strategy_options: dict[str, Any]
    init_from: str | None
    usr_dir: str | None  # Only ever quoted in messages, never imported.
    versions: dict[str, str]
    hardware: dict[str, Any] = field(default_factory=dict)  # Of the latest training.
    assets: dict[str, Any] = field(default_factory=dict)  # From `Problem.save_assets`.

    def check(self) -> None:
        """Raise a TypeError or an Error for a key or a type that tfmgpu would not have stored."""
        for name, hint in typing.get_type_hints(Record).items():
            expected = dict if typing.get_origin(hint) is dict else hint
            value = getattr(self, name)
            if not isinstance(value, int | float if hint is float else expected):
                raise TypeError(f"{name} cannot be {value!r:.60}")
        self.typed_spec()
        Cadence(**self.cadence)
        known = {name for kind in _STRATEGIES for name in inspect.signature(kind).parameters}
        if unknown := self.strategy_options.keys() - known:
            raise unknown_name("strategy option", min(unknown), known)

    def typed_spec(self) -> Any:
        return objective_for(self.kind).spec_type(**self.spec)

    def course(self) -> Course:
        return Course(self.train_steps, self.steps_per_epoch, self.global_batch_size)

    def asset_files(self) -> set[str]:
        """Return the names of the files in the run that `assets` refer to."""
        entries = [entry for entry in self.assets.values() if isinstance(entry, dict)]
        return {Path(entry["file"]).name for entry in entries if "file" in entry}

    def make_model(self) -> keras.Model:
        """Return the run's model with new weights."""
        self.require_registered("model")
        with files.quoting_source(self.hparams):
            return make_model(self.model, self.kind, self.typed_spec(), HParams(**self.hparams))

    def make_problem(self, **changes: Any) -> Any:
        """Return the problem as it was configured for training, but for the data flags given."""
        self.require_registered("problem")
        problem = registry.problem(self.problem)
        if unknown := self.problem_options.keys() - set(problem.data_options):
            with files.quoting_source(self.problem_options):
                raise unknown_name("data flag", min(unknown), problem.data_options)
        return problem.configure(**(self.problem_options | changes))

    def require_registered(self, what: str) -> None:
        """Refuse a run whose own "model" or "problem" has not been imported."""
        if what == "problem":
            known = registry.has_problem(self.problem)
        else:
            known = self.model in registry.list_models()
        if not known:
            raise Error(
                f"This run needs the {what} {getattr(self, what)!r}, which is not registered. "
                f"Pass --usr_dir={self.usr_dir or 'FOLDER'} if you trust that code, or import the "
                "module that registers it."
            )


class RunFolder:
    """The files of one run. docs/runs.md describes them."""

    def __init__(self, path: files.PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self.record_file = self.path / "run.json"
        self.model_file = self.path / "model.keras"
        self._average_file = self.path / "average.json"
        self._samples_file = self.path / "samples.json"
        self.report_file = self.path / "report.html"
        self.events_dir = self.path / "tensorboard"
        self.metrics_file = self.path / "metrics.jsonl"
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self._host_model: tuple[Record, keras.Model] | None = None

    def has_begun(self) -> bool:
        """Say whether the folder holds trained weights, which must not be overwritten."""
        return bool(self.checkpoints.steps()) or self.model_file.exists()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder for one trainer, and sweep up after one that was killed."""
        self._refuse_tensor2tensor()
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
            self._refuse_tensor2tensor()
            raise Error(
                f"{self.path} is not a run: it has no run.json. "
                "Give the --output_dir of a `tfmgpu train`, or a new folder to start one."
            )
        content = files.read_json(self.record_file, FORMAT_VERSION)
        try:
            record = Record(**content)
            record.check()
        except (TypeError, Error) as error:
            raise files.damaged(self.record_file, str(error).rstrip(".")) from error
        return record

    def write_record(self, record: Record) -> None:
        files.write_json(self.record_file, dataclasses.asdict(record), FORMAT_VERSION)

    @contextlib.contextmanager
    def recording(self, record: Record) -> Iterator[None]:
        """Write `record`, and take it back if training fails before it has saved anything.

        Otherwise the setting that made it fail would be the run's from then on.
        """
        steps = self.checkpoints.steps()
        earlier = self.read_record() if self.has_begun() else None
        self.write_record(record)
        try:
            yield
        except Exception:
            if self.checkpoints.steps() == steps:
                with contextlib.suppress(OSError):  # A full disk is reported by the first error.
                    if earlier:
                        self.write_record(earlier)
                    else:
                        self.record_file.unlink()
            raise

    def stored_path(self, path: Path) -> str:
        """Return how the record spells `path`; `self.path / that` gives it back."""
        path = path.expanduser().absolute()
        return os.fspath(path.relative_to(self.path) if path.is_relative_to(self.path) else path)

    def publish(
        self, checkpoint: Checkpoint, record: Record, averaged_steps: Sequence[int] = ()
    ) -> None:
        """Write a checkpoint's weights as `model.keras`, through a copy in the host's memory."""
        with tf.device("CPU:0"):
            if not (self._host_model and self._host_model[0] is record):
                self._host_model = record, record.make_model()  # Once for a whole training.
            model = self._host_model[1]
            checkpoint.restore_weights(model)
            self._average_file.unlink(missing_ok=True)
            self.write_model(model)
        if averaged_steps:
            files.write_json(self._average_file, {"steps": list(averaged_steps)}, FORMAT_VERSION)

    def write_samples(self, step: int, samples: dict[str, Any]) -> None:
        """Keep what the best weights make of the dev data, so that a report needs no model."""
        files.write_json(self._samples_file, {"step": step, **samples}, FORMAT_VERSION)

    def read_samples(self) -> dict[str, Any]:
        exists = self._samples_file.exists()
        return files.read_json(self._samples_file, FORMAT_VERSION) if exists else {}

    def averaged_steps(self) -> list[int]:
        """Return the steps that `model.keras` is the mean of; none if it is no mean."""
        if not self._average_file.exists():
            return []
        return files.read_json(self._average_file, FORMAT_VERSION)["steps"]

    def holds_average(self) -> bool:
        """Say whether `model.keras` is a mean that was taken after the latest checkpoint."""
        return any(step in self.averaged_steps() for step in self.checkpoints.steps()[-1:])

    def _refuse_tensor2tensor(self) -> None:
        if not self.record_file.exists() and any(self.path.glob("model.ckpt-*")):
            raise Error(
                f"{self.path} holds tensor2tensor's TF1 checkpoints (model.ckpt-*), which tfmgpu "
                "cannot load. Nothing was changed. Train in a new --output_dir; the data and the "
                "vocabulary can stay as they are."
            )

    def write_model(self, model: keras.Model) -> None:
        try:
            model.get_config()
        except NotImplementedError:
            # A class that takes (spec, hparams) has no config of its own. `load` builds the
            # model from the record and reads only the weights, so it needs none.
            model.get_config = lambda: {"name": model.name}
        with files.replacing(self.model_file) as temporary, _quiet_keras():
            model.save(temporary)
            model_file.add_names(temporary, model)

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
            model_file.uncross(self.model_file, model)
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
