"""Small folders of images whose class is their main colour."""

import struct
import zlib

import numpy as np
from PIL import Image

from tfmgpu_problems.images import ClassifyImages

COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}


def write_classes(folder, counts, seed=0, size=(12, 12)):
    """Write `{class: how many}` noisy PNG files, and return the folder."""
    rng = np.random.default_rng(seed)
    for name, count in counts.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = np.add(COLOURS.get(name, 120), rng.integers(-40, 40, (*size, 3)))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.png")
    return folder


def write_deep_png(path, values):
    """Write `[height, width, channels]` in 16 bits, which Pillow does only for grey."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBxxx", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def deepened(folder, low, gain):
    """Turn each of a folder's images into 16 bits, as `low + gain * value`."""
    for path in folder.rglob("*.png"):
        write_deep_png(path, low + gain * np.atleast_3d(Image.open(path)).astype(np.uint16))
    return folder


def classify(train, **options):
    return ClassifyImages().configure(train=train, **options)
