"""`export`: the choice of a format, and a folder that appears only once it is whole."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfmgpu import files
from tfmgpu.errors import Error, unknown_name
from tfmgpu.training.export.ctranslate import write_ctranslate2
from tfmgpu.training.export.saved_model import write_saved_model
from tfmgpu.training.runs import load_on_host

FORMAT_VERSION = 1
_FORMATS = ("saved_model", "ctranslate2")
_MARKER = "tfmgpu_export.json"


def export(
    output_dir: files.PathLike,
    export_dir: files.PathLike,
    *,
    format: str = "saved_model",
    checkpoint: str | int | None = None,
    decode_hparams: str | dict[str, Any] | None = None,
    quantization: str | None = None,
    usr_dir: files.PathLike | None = None,
    default_signature: str | None = None,
) -> dict[str, Any]:
    """Export a run in float32, and return a description of the result.

    Args:
        output_dir: The run's folder.
        export_dir: A new or empty folder, or an earlier export, which is replaced.
        format: "saved_model", or for a Transformer "ctranslate2".
        checkpoint: "best", "latest" or a step. The default is the weights in `model.keras`.
        decode_hparams: For a SavedModel on text: the search that is built into it.
        quantization: For CTranslate2: "int8", or another of its weight types.
        usr_dir: A folder to import first, for a run of your own model.
        default_signature: For a SavedModel: another signature to serve as `serving_default`.
    """
    if format not in _FORMATS:
        raise unknown_name("--format", format, _FORMATS)
    if quantization and format != "ctranslate2":
        raise Error("--quantization needs --format=ctranslate2.")
    if decode_hparams and format != "saved_model":
        raise Error("CTranslate2 takes the search's settings at each call. Drop --decode_hparams.")
    target = Path(export_dir).expanduser().resolve()
    if target.exists() and not _is_replaceable(target):
        raise Error(f"{target} holds files that no export wrote. Name a new or an empty folder.")
    run = load_on_host(output_dir, checkpoint, usr_dir)
    with (
        files.explaining_os_errors(),
        tempfile.TemporaryDirectory(
            dir=files.make_folder(target.parent), prefix=".tmp-"
        ) as scratch,
        tf.device("CPU:0"),
    ):
        fresh = files.make_folder(Path(scratch, "new"))
        if format == "saved_model":
            details = write_saved_model(run, fresh, decode_hparams, default_signature)
        else:
            details = write_ctranslate2(run, fresh, quantization)
        written = sorted(path.name for path in fresh.iterdir())
        description = {"format": format, "files": written, **details}
        files.write_json(fresh / _MARKER, description, FORMAT_VERSION)
        if target.exists():
            shutil.move(target, Path(scratch, "old"))
        fresh.rename(target)
    return {"export_dir": str(target), **description}


def _is_replaceable(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    marker = folder / _MARKER
    ours = files.read_json(marker, FORMAT_VERSION)["files"] if marker.exists() else []
    return {path.name for path in folder.iterdir()} <= {_MARKER, *ours}
