"""Decoded images on disk, which training maps into memory.

`NAME.pixels.bin` holds the images' bytes end to end, each at its own size, and `NAME.index.npy`
a row for each. The first use at a model's size adds `NAME.HxWxC-ID.bin`, a plain array.
"""

import array
import glob
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfmgpu import files
from tfmgpu.data.folder import DataFolder
from tfmgpu.data.images.decoding import Shape, Unreadable, fit
from tfmgpu.data.problem import SPLITS
from tfmgpu.data.shuffle import mix
from tfmgpu.errors import Error
from tfmgpu.log import log

_ROW = np.dtype([("shape", "<i4", 3), ("label", "<i4"), ("split", "<i4")])
_TRAIN, _EVAL, _TEST = range(3)
_DEV_FRACTION = 0.3
_DEV_FRACTION_BESIDE_TEST = 0.1  # Dev then only has to pick the best weights.
_MOST_DEV_BESIDE_TEST = 5000


class Example(NamedTuple):
    split: str
    label: str
    pixels: np.ndarray


class Images(NamedTuple):
    """One split: its example n is `pixels[rows[n]]`, of the class `labels[n]`."""

    pixels: np.ndarray
    rows: np.ndarray
    labels: np.ndarray


def write(
    folder: DataFolder,
    fingerprint: str,
    examples: Iterable[Example],
    dev_fraction: float | None,
    class_order: Sequence[str] | None = None,
) -> None:
    """Store the examples, holding dev out of train if there is none. Call it under the lock."""
    with folder.staging() as staging:
        met: dict[str, int] = {}
        rows, digest = array.array("i"), hashlib.sha256()
        with (staging / f"{folder.name}.pixels.bin").open("wb") as file:
            for split, label, pixels in examples:
                file.write(content := pixels.tobytes())
                digest.update(content)
                rows.extend([*pixels.shape, met.setdefault(label, len(met)), SPLITS.index(split)])
        index = np.array(rows, "<i4").view(_ROW)
        classes = list(class_order or sorted(met))
        numbers = {name: number for number, name in enumerate(classes)}
        index["label"] = np.array([numbers[name] for name in met], int)[index["label"]]
        _check_classes(index, classes, all_known=class_order is not None)
        if _EVAL not in index["split"]:
            _hold_out(index, dev_fraction)
        np.save(staging / f"{folder.name}.index.npy", index, allow_pickle=False)
        digest.update(index.tobytes() + ascii(classes).encode())
        summary = _summary(index, classes) | {"data_id": digest.hexdigest()}
        folder.publish(staging, fingerprint, summary=summary)
    for stale in folder.path.glob(f"{glob.escape(folder.name)}.[0-9]*x*x*-????????????.bin"):
        stale.unlink()


def read(folder: DataFolder, split: str, shape: Shape) -> Images:
    """Return a split's images at `shape`, without loading any."""
    index = np.load(folder.file(f"{folder.name}.index.npy"), allow_pickle=False)
    path = folder.file(f"{folder.name}.pixels.bin")
    if (index["shape"] != shape).any():
        path = _fitted(folder, path, index["shape"], shape)
    rows = np.flatnonzero(index["split"] == SPLITS.index(split))
    pixels = np.memmap(path, np.uint8, "r", shape=(len(index), *shape))
    return Images(pixels, rows, index["label"][rows])


def _fitted(folder: DataFolder, source: Path, shapes: np.ndarray, shape: Shape) -> Path:
    size, data_id = "x".join(map(str, shape)), folder.manifest()["summary"]["data_id"]
    name = f"{folder.name}.{size}-{data_id[:12]}.bin"

    def is_whole(path: Path) -> bool:
        return path.is_file() and path.stat().st_size == len(shapes) * np.prod(shape)

    if is_whole(folder.path / name):
        return folder.path / name
    with folder.locked() as place:
        if not is_whole(place / name):
            log.info(f"Resizing {len(shapes):,} images to {shape[0]}x{shape[1]}.")
            with (
                source.open("rb") as stored,
                files.replacing(place / name) as temporary,
                temporary.open("wb") as file,
            ):
                for own in shapes:
                    pixels = np.frombuffer(stored.read(own.prod()), np.uint8).reshape(own)
                    try:
                        file.write(fit(pixels, shape).tobytes())
                    except Unreadable as reason:
                        raise Error(
                            f"An image does not fit: {reason}. Make read_image return the same "
                            "channels for all."
                        ) from None
        return place / name


def _check_classes(index: np.ndarray, classes: list[str], all_known: bool) -> None:
    trained = set(index["label"][index["split"] == _TRAIN].tolist())
    if len(trained) < 2:
        found = f"only the class {classes[trained.pop()]!r}" if trained else "no class"
        raise Error(
            f"The training images have {found}, and at least two are needed. Give a folder with "
            "a folder for each class, such as photos/cat/ and photos/dog/."
        )
    if not all_known and (others := [n for i, n in enumerate(classes) if i not in trained]):
        raise Error(
            f"The class {others[0]!r} has dev or test images, but none for training. "
            "Give its folders the same name in every split, or remove them."
        )


def _hold_out(index: np.ndarray, fraction: float | None) -> None:
    """Move the same share of every class to dev, but never its last training image."""
    training = np.flatnonzero(index["split"] == _TRAIN)
    if fraction is None:
        beside_test = min(_DEV_FRACTION_BESIDE_TEST, _MOST_DEV_BESIDE_TEST / len(training))
        fraction = beside_test if _TEST in index["split"] else _DEV_FRACTION
    labels = index["label"][training]
    for label in np.unique(labels):
        members = training[labels == label]
        count = min(max(1, round(fraction * len(members))), len(members) - 1)
        order = np.argsort(mix(label, np.arange(len(members))))
        index["split"][members[order[:count]]] = _EVAL
    if held := np.count_nonzero(index["split"] == _EVAL):
        log.info(f"Holding out {held:,} of the {len(training):,} training images as the dev split.")
    else:
        log.warning("Every class has one image, so none can be held out as the dev split.")


def _summary(index: np.ndarray, classes: list[str]) -> dict[str, Any]:
    counts = np.bincount(index["split"], minlength=len(SPLITS)).tolist()
    shapes = index["shape"][index["split"] == _TRAIN]
    return {
        "splits": {split: {"examples": n} for split, n in zip(SPLITS, counts, strict=True) if n},
        "classes": classes,
        "shape": [*np.median(shapes[:, :2], axis=0).astype(int).tolist(), int(shapes[:, 2].max())],
    }
