"""Periodic averaging."""

from tfmgpu.distribute.mirrored import MirroredStrategy


class PeriodicAveragingStrategy(MirroredStrategy):
    """Not built yet."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError
