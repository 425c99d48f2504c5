"""A problem with its own read function."""

import wave

import numpy as np

import tfmgpu
from tfmgpu_problems.images import ClassifyImages


@tfmgpu.register_problem
class ClassifySounds(ClassifyImages):  # This base class brings the flags --train and --dev.
    """Classify WAV files by their spectrograms."""

    allow_flips = False  # Backwards, a rising tone would be a falling one.

    def read_image(self, path):
        with wave.open(str(path)) as sound:
            samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16)
        frames = samples[: len(samples) // 64 * 64].reshape(-1, 64) * np.hanning(64)
        strength = np.abs(np.fft.rfft(frames)).T
        return strength / strength.max()  # [frequency, time], from 0 to 1.
