"""A kind of problem, as the five parts that the rest of tfmgpu asks for."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING

from tfmgpu.training.reporter import Reporter

if TYPE_CHECKING:
    from tfmgpu.cli.task_commands import Commands
    from tfmgpu.models.objective import Objective
    from tfmgpu.training.plugin import TrainerPlugin
    from tfmgpu.training.run import Run


class Task(abc.ABC):
    """All that is particular to one `Problem.kind`. Register a subclass with `register_task`.

    The parts come from methods, so that each can import its libraries when it is first needed.
    `objective` and `run_class` are required.
    """

    @abc.abstractmethod
    def objective(self) -> Objective:
        """Return the spec, hparams, loss, metrics and optimizer."""

    @abc.abstractmethod
    def run_class(self) -> type[Run]:
        """Return the class of what `tfmgpu.load` gives the user, to predict and evaluate with."""

    def plugin_class(self) -> type[TrainerPlugin]:
        """Return the class that scores dev data during training, fine-tunes and exports."""
        from tfmgpu.training.plugin import TrainerPlugin

        return TrainerPlugin

    def reporter(self) -> Reporter:
        """Return what the progress lines and the report show."""
        return Reporter()

    def commands(self) -> Commands:
        """Return what `predict`, `evaluate` and `datagen` read and print."""
        from tfmgpu.cli.task_commands import Commands

        return Commands()
