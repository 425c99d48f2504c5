"""Tools that tell users whether several devices give the right answer, and how fast."""

from tfmgpu.diagnose.diagnosis import Diagnosis
from tfmgpu.diagnose.examination import doctor
from tfmgpu.diagnose.verification import Verification, verify

__all__ = ["Diagnosis", "Verification", "doctor", "verify"]
