"""A folder for `--usr_dir`: a problem, a model and an hparams set of your own.

    tfmgpu train --usr_dir=examples/my_project --problem=spell_numbers --model=small_gru \\
        --train_steps=600 --output_dir=runs/spell
    echo "4 0 7" | tfmgpu decode --usr_dir=examples/my_project --output_dir=runs/spell

The first command again, with more steps, resumes.
"""

from . import model as model
from . import problem as problem
