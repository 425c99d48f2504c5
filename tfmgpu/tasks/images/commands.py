"""The commands on images."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfmgpu.cli import streams, text
from tfmgpu.cli.output import Output
from tfmgpu.cli.run_options import EvaluateOptions, PredictOptions
from tfmgpu.cli.task_commands import Commands
from tfmgpu.data.images import decoding, layout
from tfmgpu.errors import Error
from tfmgpu.files import explaining_os_errors
from tfmgpu.log import log
from tfmgpu.tasks.images.run import ImageRun
from tfmgpu.terminal import one_line

_MOST_CLASSES_IN_A_MATRIX = 40


class ImageCommands(Commands[ImageRun]):
    def predict(self, options: PredictOptions, output: Output) -> None:
        """Write `path, class, probability` for each image; the last two are empty if it is bad."""
        source, target = options.decode_from_file, options.decode_to_file
        in_json = output.json and target in (None, "-")
        count, outputs = 0, []
        with streams.output_stream(target, source) as stream:
            run = self.open(options)
            for path, answer in _answers(run, source, options.encoding):
                row: dict[str, Any] = {"path": path, "class": None, "probability": None}
                if not isinstance(answer, decoding.Unreadable):
                    best = run.spec.classes[answer.argmax()]
                    row |= {"class": best, "probability": round(float(answer.max()), 4)}
                elif path:
                    log.warning("Cannot read %s: %s.", path, answer)
                count += 1
                if in_json:
                    outputs.append(row)
                else:
                    print(
                        "\t".join(map(_cell, row.values())) if path else "", file=stream, flush=True
                    )
        if output.json:
            result = {"outputs": outputs} if in_json else {"decode_to_file": target}
            output.show({"lines": count, **result}, text.scores)

    def evaluate(self, options: EvaluateOptions) -> dict[str, Any]:
        options.allow_only()  # --encoding is for a list of paths, which only `predict` reads.
        return self.open(options).evaluate(options.test)

    def describe_scores(self, result: dict[str, Any]) -> Iterator[str]:
        yield from text.scores({k: v for k, v in result.items() if not isinstance(v, list | dict)})
        with_matrix = len(result["classes"]) <= _MOST_CLASSES_IN_A_MATRIX
        columns = len(result["classes"]) if with_matrix else 0
        rows = [["", "class", "images", "accuracy", *range(columns)]]
        for number, (name, accuracy) in enumerate(result["class_accuracy"].items()):
            counts = result["confusion"][number]
            share = "-" if accuracy is None else f"{accuracy:.1%}"
            rows.append([number, name, sum(counts), share, *counts[:columns]])
        yield ""
        if with_matrix:
            yield (
                "Confusion matrix: a row is the true class, "
                "and a numbered column the predicted one."
            )
        else:
            yield "With so many classes, only --json gives the confusion matrix."
        yield from text.table(rows)

    def describe_data(self, summary: dict[str, Any]) -> Iterator[str]:
        yield from text.splits(summary)
        classes = list(map(one_line, summary["classes"]))
        more = ", ..." if classes[_MOST_CLASSES_IN_A_MATRIX:] else "."
        yield f"{len(classes):,} classes: {', '.join(classes[:_MOST_CLASSES_IN_A_MATRIX])}{more}"


def _answers(
    run: ImageRun, source: str | None, encoding: str | None
) -> Iterator[tuple[str, np.ndarray | decoding.Unreadable]]:
    """Yield each path and its answer, from a folder, one image, or a list of paths."""
    place = Path(source or "-").expanduser()
    if place.is_dir():
        with explaining_os_errors():
            paths = list(layout.files_under(place))
        answers = dict(zip(paths, run.answers(paths), strict=True))
        faults = {path: a for path, a in answers.items() if isinstance(a, decoding.Unreadable)}
        suffixes = {path.suffix.lower() for path in answers.keys() - faults.keys()}
        for path, fault in faults.items():
            if layout.is_side_file(path, fault, suffixes):
                del answers[path]
        if not answers:
            raise Error(f"{source} holds no readable image. Give a folder of them, or one image.")
        yield from ((str(path), answer) for path, answer in answers.items())
        return
    if place.is_file():
        (answer,) = run.answers([place])
        if not isinstance(answer, decoding.Unreadable):
            yield str(source), answer
            return
        if not layout.is_side_file(place, answer):
            raise Error(f"Cannot read {source}: {answer}. Give another image.")
    for lines in streams.input_chunks(source, encoding):
        listed = [_path(line) for line in lines]
        yield from zip(listed, run.answers(listed), strict=True)


def _path(line: str) -> str:
    """Undo the spaces and quotes that editors, and Windows's "Copy as path", put around one."""
    return line.strip().removeprefix('"').removesuffix('"')


def _cell(value: Any) -> str:
    """Return text that stays in its cell, and that no spreadsheet takes for a formula."""
    cell = "" if value is None else one_line(str(value))
    return "'" + cell if re.match(r'[=@"]|[+-](?!\d+$)', cell) else cell
