"""`python -m tfmgpu` is the `tfmgpu` command."""

import sys

from tfmgpu.cli import main

sys.exit(main())
