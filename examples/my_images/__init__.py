"""A folder for `--usr_dir`: a CNN of your own, and a function that reads sounds as images.

    python examples/my_images/make_sounds.py sounds
    tfmgpu train --usr_dir=examples/my_images --problem=classify_sounds --model=small_cnn \\
        --train sounds --train_steps=100 --cpu_devices=2 --output_dir=runs/sounds
    tfmgpu evaluate --usr_dir=examples/my_images --output_dir=runs/sounds
    ls sounds/*/0.wav | tfmgpu predict --usr_dir=examples/my_images --output_dir=runs/sounds

On a machine with GPUs, leave --cpu_devices out.
"""

from . import model as model
from . import problem as problem
