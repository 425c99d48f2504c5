"""The subcommands. Each docstring is that command's help."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

from tfmgpu import registry
from tfmgpu.cli import streams, text
from tfmgpu.cli.output import Output
from tfmgpu.training.options import DataOptions, DeviceOptions, TrainOptions
from tfmgpu.version import __version__

if TYPE_CHECKING:
    from tfmgpu.training.run import Run

app = App(
    name="tfmgpu",
    help="Train on all your GPUs. Flags take _ or -, and = or a space.",
    version=__version__,
    default_parameter=Parameter(
        negative=(), consume_multiple=1, json_list=False, name_transform=lambda name: name
    ),
    help_format="plaintext",
    result_action="return_value",
    suppress_keyboard_interrupt=False,
    verbose=False,
)
_FLAT = Parameter(name="*")
_Output = Annotated[Output, _FLAT]
_PLAIN = Output()


@dataclass(kw_only=True)
class RunOptions(DeviceOptions):
    output_dir: str
    """The run's folder."""
    checkpoint: str | None = None
    """best, latest or a step. The default is the run's model.keras."""
    decode_hparams: str | None = None
    """Changes to the search, such as beam_size=5,alpha=1."""
    strategy: str | None = None
    """mirrored or layer_split. By default layers are split if they were in training."""
    usr_dir: str | None = None
    """The folder of your own code, if the run needs it."""
    encoding: str | None = None
    """The input's encoding, where it cannot be told from its content."""

    def open(self) -> "Run":
        from tfmgpu.devices import configure_from_flags
        from tfmgpu.training.run import load
        from tfmgpu.training.translation import decode_settings

        decode_settings(self.decode_hparams)
        devices = configure_from_flags(**self.given(DeviceOptions))
        return load(
            self.output_dir,
            self.checkpoint,
            usr_dir=self.usr_dir,
            devices=devices,
            strategy=self.strategy,
        )


@app.command
def train(
    *, options: Annotated[TrainOptions | None, _FLAT] = None, output: _Output = _PLAIN
) -> None:
    """Generate missing data, train, evaluate and save. The same command again resumes."""
    output.start_tensorflow()
    from tfmgpu.training.trainer import dry_run, train_in_folder

    if options and options.dry_run:
        estimate = dry_run(options)
        output.show(estimate.as_dict(), lambda _: [str(estimate)])
    else:
        output.show(train_in_folder(options or TrainOptions()), text.training)


@app.command
def verify(
    *,
    options: Annotated[TrainOptions | None, _FLAT] = None,
    steps: int = 10,
    output: _Output = _PLAIN,
) -> int:
    """Check that these devices train as one does, or exit 1. Takes train's flags.

    Args:
        steps: How many steps to compare.
    """
    output.start_tensorflow()
    from tfmgpu.diagnose.from_flags import verify_training

    result = verify_training(options or TrainOptions(), steps)
    output.show(result.as_dict(), lambda _: [str(result)])
    return int(not result.ok)


@app.command
def datagen(
    *, options: Annotated[DataOptions | None, _FLAT] = None, output: _Output = _PLAIN
) -> None:
    """Write a problem's vocabulary and shards, without training."""
    output.start_tensorflow()
    from tfmgpu.training.trainer import generate_data

    output.show(generate_data(options or DataOptions()), text.data)


@app.command(alias="predict")
def decode(
    *,
    options: Annotated[RunOptions, _FLAT],
    decode_from_file: str | None = None,
    decode_to_file: str | None = None,
    output: _Output = _PLAIN,
) -> None:
    """Translate with a trained run: one line out for every line in.

    Args:
        decode_from_file: The sentences, one a line. The default is standard input.
        decode_to_file: Where the translations go. The default is standard output.
    """
    chunks = streams.input_chunks(decode_from_file, options.encoding)
    in_json = output.json and decode_to_file in (None, "-")
    count, outputs = 0, []
    with streams.output_stream(decode_to_file, decode_from_file) as stream:
        output.start_tensorflow()
        for lines in options.open().predict_chunks(chunks, options.decode_hparams):
            count += len(lines)
            if in_json:
                outputs += lines
            else:
                stream.writelines(f"{line}\n" for line in lines)
                stream.flush()
    if output.json:
        result = {"outputs": outputs} if in_json else {"decode_to_file": decode_to_file}
        output.show({"lines": count, **result}, text.scores)


@app.command
def evaluate(
    *,
    options: Annotated[RunOptions, _FLAT],
    test: list[str] | None = None,
    output: _Output = _PLAIN,
) -> None:
    """Score a trained run.

    Args:
        test: A source and a reference file, or one TSV. The default is the problem's test
            split, else its dev split.
    """
    output.start_tensorflow()
    scores = options.open().evaluate(test, options.decode_hparams, encoding=options.encoding)
    output.show(scores, text.scores)


@app.command(name="list")
def list_(
    *, usr_dir: str | None = None, hparams_set: str | None = None, output: _Output = _PLAIN
) -> None:
    """Show the registered problems, models and hparams sets.

    Args:
        usr_dir: A folder of your own code to import first.
        hparams_set: Show this set's values, and what each does.
    """
    output.start_tensorflow()
    if usr_dir is not None:
        registry.import_usr_dir(usr_dir)
    if hparams_set is None:
        summaries = registry.summaries()
        output.show({k: list(v) for k, v in summaries.items()}, lambda _: text.names(summaries))
        return
    hparams = registry.hparams(hparams_set)
    descriptions = {name: hparams.description(name) for name in hparams.values()}
    output.show({"hparams": hparams.values(), "descriptions": descriptions}, text.hparams)


@app.command
def devices(*, output: _Output = _PLAIN) -> None:
    """Show the GPUs and the CPU, without taking memory on any."""
    output.start_tensorflow()
    from tfmgpu.devices import describe_hardware

    output.show(describe_hardware(), text.hardware)
