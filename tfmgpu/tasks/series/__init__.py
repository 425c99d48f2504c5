"""The task of the problems whose kind is "series"."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfmgpu import registry
from tfmgpu.tasks.task import Task

if TYPE_CHECKING:
    from tfmgpu.tasks.task import Commands, Objective, Reporter, Run, TrainerPlugin


@registry.register_task("series")
class SeriesTask(Task):
    """Forecasting some columns of a series from its past."""

    def objective(self) -> Objective:
        from tfmgpu.tasks.series.objective import SeriesObjective

        return SeriesObjective()

    def run_class(self) -> type[Run]:
        from tfmgpu.tasks.series.run import SeriesRun

        return SeriesRun

    def plugin_class(self) -> type[TrainerPlugin]:
        from tfmgpu.tasks.series.plugin import SeriesPlugin

        return SeriesPlugin

    def reporter(self) -> Reporter:
        from tfmgpu.tasks.series.reporter import SeriesReporter

        return SeriesReporter()

    def commands(self) -> Commands:
        from tfmgpu.tasks.series.commands import SeriesCommands

        return SeriesCommands()
