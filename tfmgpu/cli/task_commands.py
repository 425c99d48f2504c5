"""What `predict`, `evaluate` and `datagen` read and print, which is each task's to say."""

from collections.abc import Iterable, Iterator
from typing import Any, Generic, cast

from tfmgpu import registry
from tfmgpu.cli import streams, text
from tfmgpu.cli.output import Output
from tfmgpu.cli.run_options import EvaluateOptions, PredictOptions, RunOptions
from tfmgpu.training.plugin import RunT


class Commands(Generic[RunT]):
    """A task's side of the command line. By default, each line of input gets a line of output.

    Attributes:
        flags: The flags that this task takes, of those that only some do. Others are refused.
    """

    flags: tuple[str, ...] = ("encoding",)

    def check(self, options: RunOptions) -> None:
        """Refuse bad flags, before anything is read."""
        options.allow_only(*self.flags)

    def open(self, options: RunOptions) -> RunT:
        """Load the run on the devices that the flags choose."""
        return cast(RunT, options.open())

    def predict(self, options: PredictOptions, output: Output) -> None:
        """Write one line for every line that comes in."""
        source, target = options.decode_from_file, options.decode_to_file
        chunks = streams.input_chunks(source, options.encoding)
        in_json = output.json and target in (None, "-")
        count, outputs = 0, []
        with streams.output_stream(target, source) as stream:
            for lines in self.answer_lines(options, chunks):
                count += len(lines)
                if in_json:
                    outputs += lines
                else:
                    stream.writelines(f"{line}\n" for line in lines)
                    stream.flush()
        if output.json:
            result = {"outputs": outputs} if in_json else {"decode_to_file": target}
            output.show({"lines": count, **result}, text.scores)

    def answer_lines(
        self, options: PredictOptions, chunks: Iterable[list[str]]
    ) -> Iterator[list[Any]]:
        """Yield the run's answers to each list of lines."""
        return map(self.open(options).predict, filter(None, chunks))

    def evaluate(self, options: EvaluateOptions) -> dict[str, Any]:
        """Return the run's scores, as JSON."""
        return self.open(options).evaluate(options.test)

    def describe_scores(self, result: dict[str, Any]) -> Iterator[str]:
        """Yield what `evaluate` returned as lines of text."""
        return text.scores(result)

    def describe_data(self, summary: dict[str, Any]) -> Iterator[str]:
        """Yield what `Problem.generate_data` returned as lines of text."""
        return text.splits(summary)


def commands_for(kind: str) -> Commands:
    """Return the commands for a `Problem.kind`."""
    return registry.task(kind).commands()
