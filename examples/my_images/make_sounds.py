"""Writes noisy rising, steady and falling tones into the folder that is named."""

import sys
import wave
from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)
for name, slope in {"rising": 1, "steady": 0, "falling": -1}.items():
    folder = Path(sys.argv[1], name)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(40):
        time = np.linspace(-1, 1, rng.integers(1800, 2400))
        pitch = rng.uniform(0.2, 0.3) + slope * rng.uniform(0.1, 0.15) * time  # Cycles a sample.
        samples = np.sin(2 * np.pi * pitch.cumsum()) + rng.normal(0, 0.3, len(time))
        with wave.open(str(folder / f"{number}.wav"), "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes((8000 * samples).astype(np.int16).tobytes())
