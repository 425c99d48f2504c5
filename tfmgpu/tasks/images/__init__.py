"""The task of the problems whose kind is "images"."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfmgpu import registry
from tfmgpu.tasks.task import Task

if TYPE_CHECKING:
    from tfmgpu.tasks.task import Commands, Objective, Reporter, Run, TrainerPlugin


@registry.register_task("images")
class ImageTask(Task):
    """Giving each image a class."""

    def objective(self) -> Objective:
        from tfmgpu.tasks.images.objective import ImageObjective

        return ImageObjective()

    def run_class(self) -> type[Run]:
        from tfmgpu.tasks.images.run import ImageRun

        return ImageRun

    def plugin_class(self) -> type[TrainerPlugin]:
        from tfmgpu.tasks.images.plugin import ImagePlugin

        return ImagePlugin

    def reporter(self) -> Reporter:
        from tfmgpu.tasks.images.reporter import ImageReporter

        return ImageReporter()

    def commands(self) -> Commands:
        from tfmgpu.tasks.images.commands import ImageCommands

        return ImageCommands()
