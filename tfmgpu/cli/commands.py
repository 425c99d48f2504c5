"""The subcommands. Each docstring is that command's help."""

from typing import Annotated

from cyclopts import App, Parameter

from tfmgpu import registry
from tfmgpu.cli import kinds, text
from tfmgpu.cli.output import Output
from tfmgpu.cli.run_options import PredictOptions, RunOptions
from tfmgpu.training.options import DataOptions, TrainOptions
from tfmgpu.version import __version__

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
    """Prepare a problem's data, without training."""
    output.start_tensorflow()
    from tfmgpu.training.trainer import generate_data

    summary = generate_data(options or DataOptions())
    output.show(summary, kinds.of(summary["kind"]).data)


@app.command(alias="predict")
def decode(*, options: Annotated[PredictOptions, _FLAT], output: _Output = _PLAIN) -> None:
    """Translate, forecast or classify with a trained run."""
    output.start_tensorflow()
    kinds.of(options.kind()).predict(options, output)


@app.command
def evaluate(
    *,
    options: Annotated[RunOptions, _FLAT],
    test: list[str] | None = None,
    output: _Output = _PLAIN,
) -> None:
    """Score a trained run.

    Args:
        test: Data in the form that --train takes. The default is the problem's test split,
            else its dev split.
    """
    output.start_tensorflow()
    kind = kinds.of(options.kind())
    output.show(kind.evaluate(options, test), kind.scores)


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
