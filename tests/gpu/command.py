"""The `tfmgpu` command for simulated GPUs: python -m tests.gpu.command train ..."""

import sys

from tests.gpu.values import weights_as_zeros
from tfmgpu import cli

with weights_as_zeros():
    sys.exit(cli.main())
