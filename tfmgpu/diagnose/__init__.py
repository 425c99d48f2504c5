"""Tools that tell users whether several devices give the right answer."""

from tfmgpu.diagnose.verification import Verification, verify

__all__ = ["Verification", "verify"]
