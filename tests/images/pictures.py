"""Small folders of images whose class is their main colour."""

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


def classify(train, **options):
    return ClassifyImages().configure(train=train, **options)
