"""A training that waits for a line of input after its second step. Its flags come as JSON."""

import json
import sys

import tfmgpu
from tests.training import cheap_model  # noqa: F401
from tests.training.runs import AfterStep

pause = AfterStep(lambda _, step: step == 2 and input("paused\n"))
tfmgpu.train(**json.loads(sys.argv[1]), callbacks=[pause])
