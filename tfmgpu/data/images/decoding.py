"""From files to pixels: bytes of shape `[height, width, channels]`."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 120_000_000
LUMA = (0.299, 0.587, 0.114)
_SHORT_SIDE, _LONG_SIDE = 256, 1024  # The most that is kept of an image.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_FILES_AT_A_TIME = 128

Reader = Callable[[Path], Any]
Shape = tuple[int, int, int]


class Unreadable(Exception):
    """Why a file gave no image."""


class TooLarge(Unreadable):
    def __init__(self) -> None:
        super().__init__(f"it has more than {MAX_PIXELS:,} pixels")


def open_image(path: Path) -> Image.Image:
    """Decode a file by its content. A large JPEG comes out at a fraction of its size."""
    with Image.open(path, formats=_FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise TooLarge
        image.draft(None, (2 * _SHORT_SIDE, 2 * _SHORT_SIDE))
        return ImageOps.exif_transpose(image)


def has_image_header(path: Path) -> bool:
    """Say whether a file starts as one of the formats that `open_image` reads."""
    try:
        with warnings.catch_warnings(action="ignore"):
            if path.is_file():
                Image.open(path, formats=_FORMATS).close()
                return True
    except Exception as error:  # A damaged image is an image still.
        return not isinstance(error, UnidentifiedImageError)
    return False


def read_all(
    paths: Sequence[Path], own_reader: Reader | None = None
) -> Iterator[np.ndarray | Unreadable]:
    """Yield each file's pixels, reduced if they are many, or else what was wrong."""

    def read(path: Path) -> np.ndarray | Unreadable:
        try:
            if not (path := path.expanduser()).is_file():  # Opening a pipe would wait for ever.
                return Unreadable("there is no such file")
            return to_pixels((own_reader or open_image)(path))
        except Unreadable as error:
            return error.with_traceback(None)
        except Image.DecompressionBombError:
            return TooLarge()
        except UnidentifiedImageError:
            return Unreadable("it is no JPEG, PNG, BMP, GIF, TIFF or WebP image")
        except Exception as error:  # Decoders raise nearly anything on damaged files.
            return Unreadable(f"{type(error).__name__}: {error}")

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        each = map if own_reader else pool.map  # A user's function need not be thread-safe.
        for start in range(0, len(paths), _FILES_AT_A_TIME):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="PIL")  # About metadata and size.
                results = list(each(read, paths[start : start + _FILES_AT_A_TIME]))
            yield from results


def to_pixels(image: Any) -> np.ndarray:
    """Turn a Pillow image or an array into bytes, reduced if they are many."""
    pixels = _bytes(_flattened(image) if isinstance(image, Image.Image) else np.asarray(image))
    sides = pixels.shape[:2]
    scale = min(1, _SHORT_SIDE / min(sides), _LONG_SIDE / max(sides))
    pixels = _resized(pixels, *(max(1, round(side * scale)) for side in sides))
    is_grey = pixels.shape[2] == 3 and (pixels[..., 1:] == pixels[..., :1]).all()
    return pixels[..., :1] if is_grey else pixels


def fit(pixels: np.ndarray, shape: Shape) -> np.ndarray:
    """Stretch the whole image to `shape`, and make it grey or colour as that requires."""
    height, width, channels = shape
    if (pixels.shape[2], channels) == (3, 1):
        pixels = np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
    if pixels.shape[2] not in (1, channels):
        raise Unreadable(f"it has {pixels.shape[2]} channels, and the model takes {channels}")
    return np.broadcast_to(_resized(pixels, height, width), shape)


def _flattened(image: Image.Image) -> np.ndarray:
    """Return grey or RGB values, with whatever is transparent shown on white."""
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16 bits, not scale them.
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65535:
            raise Unreadable("it holds integers that do not fit 16 bits")
        return values.astype(np.uint16)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(image if image.mode in ("L", "F", "RGB") else image.convert("RGB"))


def _bytes(values: np.ndarray) -> np.ndarray:
    if values.ndim not in (2, 3) or not values.size:
        raise Unreadable(f"its shape is {values.shape}, not [height, width, channels]")
    values = np.atleast_3d(values)
    if values.shape[0] * values.shape[1] > MAX_PIXELS:
        raise TooLarge
    if values.dtype.kind == "u" and values.itemsize <= 2:
        return (values >> 8).astype(np.uint8) if values.itemsize == 2 else values
    if values.dtype.kind in "bf" and values.min() >= -1e-6 and values.max() <= 1 + 1e-6:
        return np.rint(values * np.float32(255)).astype(np.uint8)
    raise Unreadable(f"its {values.dtype} values are not uint8, uint16, or floats from 0 to 1")


def _resized(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    if pixels.shape[:2] == (height, width):
        return pixels
    planes = [pixels] if pixels.shape[2] == 3 else list(np.moveaxis(pixels, 2, 0))
    images = (Image.fromarray(p).resize((width, height), Image.Resampling.BILINEAR) for p in planes)
    return np.dstack([np.asarray(image) for image in images])
