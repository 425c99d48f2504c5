"""The commands on text."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from tfmgpu.cli.run_options import EvaluateOptions, PredictOptions, RunOptions
from tfmgpu.cli.task_commands import Commands
from tfmgpu.tasks.text.decode_hparams import decode_settings
from tfmgpu.tasks.text.run import TextRun


class TextCommands(Commands[TextRun]):
    flags = ("decode_hparams", "encoding", "bleu_tokenizer")

    def check(self, options: RunOptions) -> None:
        super().check(options)
        decode_settings(options.decode_hparams)

    def open(self, options: RunOptions) -> TextRun:
        _limit_search_threads(options.cpu_devices or 1)
        return super().open(options)

    def answer_lines(
        self, options: PredictOptions, chunks: Iterable[list[str]]
    ) -> Iterator[list[str]]:
        return self.open(options).predict_chunks(chunks, options.decode_hparams)

    def evaluate(self, options: EvaluateOptions) -> dict[str, Any]:
        return self.open(options).evaluate(
            options.test,
            options.decode_hparams,
            encoding=options.encoding,
            bleu_tokenizer=options.bleu_tokenizer,
        )

    def describe_data(self, summary: dict[str, Any]) -> Iterator[str]:
        yield from super().describe_data(summary)
        yield f"The vocabulary has {summary['vocab_size']:,} entries."


def _limit_search_threads(cpu_devices: int) -> None:
    """Without a GPU, have one inter-op thread for each batch that is searched at once.

    By default there is one for each core, and each keeps about 300 MB of oneDNN's code. An
    operation still spreads its own work over all cores.
    """
    if not (tf.config.list_physical_devices("GPU") or "TF_NUM_INTEROP_THREADS" in os.environ):
        with contextlib.suppress(RuntimeError):  # TensorFlow has started already.
            tf.config.threading.set_inter_op_parallelism_threads(max(cpu_devices, 2))
