"""The flags of the commands that open a trained run."""

import contextlib
import os
from dataclasses import dataclass
from typing import Any

from tfmgpu.errors import Error
from tfmgpu.training.options import DeviceOptions, ReadingOptions


@dataclass(kw_only=True)
class RunOptions(DeviceOptions, ReadingOptions):
    output_dir: str
    """The run's folder."""
    checkpoint: str | None = None
    """best, latest or a step. The default is the run's model.keras."""
    decode_hparams: str | None = None
    """For text: changes to the search, such as beam_size=5,alpha=1."""
    strategy: str | None = None
    """mirrored or layer_split. By default layers are split if they were in training."""
    precision: str | None = None
    """Another precision to compute in than the run's, such as float32."""
    usr_dir: str | None = None
    """The folder of your own code, if the run needs it."""

    def kind(self) -> str:
        """Return the kind of the run's problem."""
        from tfmgpu.training.folder import RunFolder

        return RunFolder(self.output_dir).read_record().kind

    def allow_only(self, *usable: str) -> None:
        """Refuse the flags that other kinds of run take, rather than ignore them."""
        for flag in ("decode_hparams", "plot", "bleu_tokenizer", *self.given(ReadingOptions)):
            if getattr(self, flag, None) is not None and flag not in usable:
                raise Error(f"--{flag} means nothing to a run on {self.kind()}. Leave it out.")

    def open(self) -> Any:
        from tfmgpu.devices import configure_from_flags
        from tfmgpu.training.runs import load

        if self.kind() == "text":
            _limit_search_threads(self.cpu_devices or 1)
        return load(
            self.output_dir,
            self.checkpoint,
            usr_dir=self.usr_dir,
            devices=configure_from_flags(**self.given(DeviceOptions)),
            strategy=self.strategy,
            precision=self.precision,
        )


@dataclass(kw_only=True)
class EvaluateOptions(RunOptions):
    test: list[str] | None = None
    """Data in the form that --train takes. The default is the problem's test split, else dev."""
    bleu_tokenizer: str | None = None
    """For text: sacreBLEU's 13a, intl, char or zh; none for tokenised text.
    The default suits the script of the references."""


@dataclass(kw_only=True)
class PredictOptions(RunOptions):
    decode_from_file: str | None = None
    """Sentences, one a line; a series; or an image, a folder of them, or paths one a line.
    The default is standard input, and for a forecast the series that it was trained on."""
    decode_to_file: str | None = None
    """Where the answers go. The default is standard output."""
    plot: str | None = None
    """For a forecast: where its picture goes."""


def _limit_search_threads(cpu_devices: int) -> None:
    """Without a GPU, have one inter-op thread for each batch that is searched at once.

    By default there is one for each core, and each keeps about 300 MB of oneDNN's code. An
    operation still spreads its own work over all cores.
    """
    import tensorflow as tf

    if not (tf.config.list_physical_devices("GPU") or "TF_NUM_INTEROP_THREADS" in os.environ):
        with contextlib.suppress(RuntimeError):  # TensorFlow has started already.
            tf.config.threading.set_inter_op_parallelism_threads(max(cpu_devices, 2))
