"""Checkpoints: NumPy archives with all that is needed to go on training from a step."""

import dataclasses
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tfmgpu import files
from tfmgpu.errors import Error
from tfmgpu.log import log

FORMAT_VERSION = 1
Arrays = dict[str, np.ndarray]


@dataclass
class Position:
    """How far training has come."""

    step: int = 0
    epoch: float = 0.0
    wall_s: float = 0.0
    totals: dict[str, int] = field(default_factory=dict)  # Examples and tokens.
    unlogged_steps: int = 0
    unlogged_sums: dict[str, float] = field(default_factory=dict)  # Of the loss and metrics.
    best_step: int | None = None
    best_loss: float | None = None
    evaluations_since_best: int = 0


@dataclass
class Checkpoint:
    """A position, and arrays in named groups: model, optimizer, seeds, loss_scale, strategy."""

    position: Position
    groups: dict[str, Arrays]

    @classmethod
    def of(cls, model: keras.Model, position: Position) -> "Checkpoint":
        # Between two averagings this also fetches the means, so they cross the link only once.
        state = model.distribute_strategy.state(model)
        groups = {
            group: {str(number): variable.numpy() for number, variable in enumerate(variables)}
            for group, variables in _variables(model).items()
        }
        return cls(position, groups | {"strategy": state})

    def is_finite(self) -> bool:
        return all(
            np.isfinite(a).all() for a in self.groups["model"].values() if a.dtype.kind == "f"
        )

    def restore(self, model: keras.Model) -> None:
        """Put a compiled model, whose optimizer is built, where this checkpoint was taken."""
        model.make_train_function()  # Making it later would seed the strategy anew.
        for group, variables in _variables(model).items():
            # A run may go on in another precision, and so gain or lose its loss scale.
            if group != "loss_scale" or (variables and group in self.groups):
                self._assign(group, variables)
        model.distribute_strategy.restore_state(model, self.groups.get("strategy", {}))

    def restore_weights(self, model: keras.Model) -> None:
        self._assign("model", model.variables)

    def _assign(self, group: str, variables: Sequence[keras.Variable]) -> None:
        arrays = list(self.groups.get(group, {}).values())
        if [array.shape for array in arrays] != [tuple(v.shape) for v in variables]:
            raise Error(
                f"The checkpoint of step {self.position.step} does not fit the {group}, whose code "
                "has changed since. Restore that code, or train in a new --output_dir."
            )
        for variable, array in zip(variables, arrays, strict=True):
            variable.assign(array)


def _variables(model: keras.Model) -> dict[str, list[keras.Variable]]:
    inner = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    of_inner = {id(variable) for variable in inner.variables}
    return {
        "model": model.variables,  # The random state is among them.
        "optimizer": inner.variables,
        "seeds": [
            model.distribute_strategy.seed_generator.state
        ],  # For draws that name no generator.
        "loss_scale": [v for v in model.optimizer.variables if id(v) not in of_inner],
    }


class _Damaged(Error):
    """A checkpoint that cannot be read."""


class Checkpoints:
    """The checkpoints of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)\.npz", file.name) for file in self.path.glob("*.npz"))
        return sorted(int(name[1]) for name in names if name)

    def write(self, checkpoint: Checkpoint) -> None:
        header = {"format_version": FORMAT_VERSION, **dataclasses.asdict(checkpoint.position)}
        header["arrays"] = sum(map(len, checkpoint.groups.values()))
        members: dict[str, Any] = {"header": np.array(json.dumps(header))}
        for group, arrays in checkpoint.groups.items():
            members |= {f"{group}/{name}": array for name, array in arrays.items()}
        files.make_folder(self.path)
        with files.replacing(self._file(checkpoint.position.step)) as temporary:
            np.savez(temporary, allow_pickle=False, **members)

    def read(self, step: int) -> Checkpoint:
        file = self._file(step)
        groups: dict[str, Arrays] = {}
        try:
            with file.open("rb") as stream, np.load(stream, allow_pickle=False) as archive:
                header = json.loads(archive["header"].item())
                files.check_format(file, header.pop("format_version"), FORMAT_VERSION)
                for member in archive.files:
                    group, _, name = member.partition("/")
                    if name:
                        groups.setdefault(group, {})[name] = archive[member]
            # A zip file has checksums for its members, but none for the list of them.
            if header.pop("arrays") != sum(map(len, groups.values())):
                raise ValueError("Some arrays are missing.")
            return Checkpoint(Position(**header), groups)
        except (Error, MemoryError):
            raise
        except Exception as error:  # Damage shows in many ways.
            raise _Damaged(f"The checkpoint {file} is damaged. Choose another.") from error

    def latest(self) -> Checkpoint:
        """Return the newest checkpoint that can be read."""
        for step in reversed(self.steps()):
            try:
                return self.read(step)
            except _Damaged:
                log.warning("The checkpoint of step %d is damaged; trying the one before.", step)
        raise Error(
            f"{self.path} holds no readable checkpoint. Restore one, or use the run's "
            "model.keras: leave out --checkpoint, or train a new run with --init_from."
        )

    def choose(self, which: str | int) -> Checkpoint:
        """Return the checkpoint that `best`, `latest` or a step names."""
        if which in ("best", "latest"):
            latest = self.latest()
            best = latest.position.best_step
            if which == "latest" or best in (None, latest.position.step):
                return latest
            which = str(best)
        if not str(which).isdecimal() or int(which) not in self.steps():
            choices = ", ".join(["best", "latest", *map(str, self.steps())])
            raise Error(f"There is no checkpoint {which!r} in {self.path}. Choose from: {choices}.")
        return self.read(int(which))

    def prune(self, keep: int, position: Position) -> None:
        """Delete all but the best and the `keep` latest up to this position."""
        for step in [step for step in self.steps() if step <= position.step][:-keep]:
            if step != position.best_step:
                self._file(step).unlink()

    def _file(self, step: int) -> Path:
        return self.path / f"step-{step:08d}.npz"
