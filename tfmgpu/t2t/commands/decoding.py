"""t2t-decoder."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from tfmgpu.cli import commands, streams
from tfmgpu.cli.output import Output
from tfmgpu.cli.run_options import RunOptions
from tfmgpu.data.text.lines import read_lines, say_once
from tfmgpu.errors import Error
from tfmgpu.hparams import HParams
from tfmgpu.log import log
from tfmgpu.t2t.absent import idle, lacking
from tfmgpu.t2t.commands import runs, tables
from tfmgpu.t2t.commands.parsing import Command, Flags
from tfmgpu.training.options import TrainOptions

if TYPE_CHECKING:
    from tfmgpu.tasks.text.run import TextRun

_DEFAULTS = {
    "beam_size": 4,
    "alpha": 0.6,
    "extra_length": 100,
    "batch_size": 0,
    "max_input_size": -1,
    "return_beams": False,
    "write_beam_scores": False,
    "num_samples": -1,
    "delimiter": "\n",
}
_ABSENT = {
    **idle("Translations go to the output only.", log_results=True),
    **idle(decode_in_memory=False, decode_timeout_mins=240, problem_idx=0, save_images=False),
    **lacking("Use --decode_to_file.", decode_to_file=""),
    **lacking("Use --decode_shards and --worker_id.", shards=1, shard_id=0),
    **lacking(
        block_size=0,
        eos_penalty=0.0,
        force_decode_length=False,
        guess_and_check_top_k=0,
        identity_output=False,
        min_length_ratio=0.0,
        num_decodes=1,
    ),
}
_LONGEST_INPUT = 1024  # tensor2tensor cuts nothing, but attention takes memory by the square.


class Settings(NamedTuple):
    """tensor2tensor's decoding hparams, and those of our search that they come to."""

    theirs: HParams
    search: dict[str, Any]


def settings_of(flags: Flags) -> Settings:
    from tfmgpu.tasks.text.decode_hparams import decode_settings

    theirs = HParams(**_DEFAULTS)
    for name, setting in _ABSENT.items():
        theirs.add_optional(name, setting.default)
    older = {n: flags.given[f"decode_{n}"] for n in _DEFAULTS if f"decode_{n}" in flags.given}
    theirs.update(older).parse(flags.decode_hparams or "")
    for name in filter(theirs.__contains__, _ABSENT):
        say_once(_ABSENT[name].judge("decode hparam", name, theirs.get(name)))
    if theirs.write_beam_scores and not theirs.return_beams:
        say_once("The decode hparam write_beam_scores has no effect without return_beams.")
    if not theirs.delimiter:
        raise Error("The decode hparam delimiter is empty. Leave it out, to have one input a line.")
    search = {name: theirs.get(name) for name in ("beam_size", "alpha", "extra_length")}
    search |= {"batch_size": theirs.batch_size} if theirs.batch_size else {}
    limit = theirs.max_input_size  # Theirs counts EOS.
    search["max_input_size"] = max(limit - 1, 1) if limit > 0 else _LONGEST_INPUT
    decode_settings(search)
    return Settings(theirs, search)


def decode(flags: Flags) -> None:
    """Translate a file, typed lines or the dev split with a run's newest checkpoint."""
    output = flags.start()
    if flags.registry_help:
        commands.list_(output=output)
    else:
        decode_as_asked(flags)


def decode_as_asked(flags: Flags) -> None:
    settings = settings_of(flags)
    if flags.score_file:
        _score(flags)
    elif flags.decode_interactive:
        _converse(runs.open_run(flags), settings, flags.given.get("encoding"))
    elif flags.decode_from_file:
        _decode_file(flags, settings)
    else:
        _decode_split(flags, settings)


def _decode_file(flags: Flags, settings: Settings) -> None:
    shard = f"{flags.given.get('worker_id', 0):03d}" if flags.decode_shards > 1 else ""
    source, delimiter = flags.decode_from_file + shard, settings.theirs.delimiter
    chunks: Iterable[list[str]] = streams.input_chunks(source, flags.given.get("encoding"))
    if delimiter != "\n":
        whole = "\n".join(itertools.chain.from_iterable(chunks))
        chunks = [whole.removesuffix(delimiter).split(delimiter)]
    run = runs.open_run(flags)
    if flags.decode_to_file or source == "-":
        target = (flags.decode_to_file or "-") + shard
    else:
        target = f"{_stem(source, flags, run, settings)}.decodes"
    _write(target, _translate(run, chunks, settings), source, delimiter)


def _decode_split(flags: Flags, settings: Settings) -> None:
    run, count = runs.open_run(flags), settings.theirs.num_samples
    problem, split, data_dir = runs.held_out(flags, run)
    pairs = list(
        itertools.islice(problem.text_pairs(split, data_dir), count if count > 0 else None)
    )
    sources, references = ([" ".join(pair[n].splitlines()) for pair in pairs] for n in (0, 1))
    lines = list(_translate(run, [sources], settings))
    _write(flags.decode_to_file, lines)
    if flags.decode_to_file not in (None, "-") and streams.is_replaceable(flags.decode_to_file):
        stem = _stem(flags.decode_to_file, flags, run, settings)
        for ending, content in {"decodes": lines, "inputs": sources, "targets": references}.items():
            _write(f"{stem}.{ending}", content)


def _converse(run: TextRun, settings: Settings, encoding: str | None) -> None:
    if sys.stdin.isatty():
        log.info("Type a sentence on each line, and q to stop.")
    with streams.output_stream(None, None) as stream:
        for chunk in streams.input_chunks(None, encoding):
            sentences = list(itertools.takewhile(lambda line: line != "q", chunk))
            stream.writelines(f"{line}\n" for line in _translate(run, [sentences], settings))
            stream.flush()
            if len(sentences) < len(chunk):
                return


def _score(flags: Flags) -> None:
    lines, pairs = list(read_lines(flags.score_file, flags.given.get("encoding"))), []
    while lines and not lines[-1].strip(" "):
        lines.pop()
    for number, line in enumerate(lines, 1):
        if line.count("\t") != 1:
            raise Error(
                f"Line {number:,} of {flags.score_file} needs exactly one tab, between the source "
                "and the target."
            )
        source, target = map(str.strip, line.split("\t"))
        pairs.append((source, target))
    losses = runs.open_run(flags).score(pairs)
    _write(flags.decode_to_file, (f"{loss:.6f}" for loss in losses), flags.score_file)


def _translate(run: TextRun, chunks: Iterable[list[str]], settings: Settings) -> Iterator[str]:
    if not settings.theirs.return_beams:
        yield from itertools.chain.from_iterable(run.predict_chunks(chunks, settings.search))
        return
    form = "{}\t{:.2f}" if settings.theirs.write_beam_scores else "{}"
    for chunk in chunks:
        for beams in run.hypotheses(chunk, settings.search):
            yield "\t".join(form.format(text.replace("\t", " "), score) for text, score in beams)


def _stem(start: str, flags: Flags, run: TextRun, settings: Settings) -> str:
    config, search = run.config, settings.search
    names = config.model, flags.hparams_set or config.hparams_set, runs.problem_name(flags)
    return (
        f"{start}.{names[0]}.{names[1]}.{names[2] or config.problem}"
        f".beam{search['beam_size']}.alpha{search['alpha']}"
    )


def _write(
    path: str | None, lines: Iterable[str], source: str | None = None, end: str = "\n"
) -> None:
    with streams.output_stream(path, source) as stream:
        stream.writelines(line + end for line in lines)
    if path not in (None, "-"):
        log.info(f"Wrote {path}.")


COMMAND = Command(
    "t2t-decoder",
    decode,
    flags={
        **tables.TASK,
        **tables.DECODING,
        "worker_id": (0, "Which of --decode_shards this is."),
        **tables.DEVICES,
        **tables.LOOP,
    },
    absent={name: flag for name, flag in tables.ABSENT.items() if name != "worker_id"},
    ours=(TrainOptions, RunOptions, Output),
    passive=tables.ONLY_FOR_TRAINING - {"worker_id"},
)
