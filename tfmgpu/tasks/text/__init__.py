"""The task of the problems whose kind is "text"."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfmgpu import registry
from tfmgpu.tasks.task import Task

if TYPE_CHECKING:
    from tfmgpu.tasks.task import Commands, Objective, Reporter, Run, TrainerPlugin


@registry.register_task("text")
class TextTask(Task):
    """Text in, text out: translation and its like."""

    def objective(self) -> Objective:
        from tfmgpu.tasks.text.objective import TextObjective

        return TextObjective()

    def run_class(self) -> type[Run]:
        from tfmgpu.tasks.text.run import TextRun

        return TextRun

    def plugin_class(self) -> type[TrainerPlugin]:
        from tfmgpu.tasks.text.plugin import TextPlugin

        return TextPlugin

    def reporter(self) -> Reporter:
        from tfmgpu.tasks.text.reporter import TextReporter

        return TextReporter()

    def commands(self) -> Commands:
        from tfmgpu.tasks.text.commands import TextCommands

        return TextCommands()
