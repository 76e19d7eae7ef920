"""Every fault that the doctor knows. Each topic's module holds its faults, and the check that finds them."""

from __future__ import annotations

from ..findings import Fault
from . import backends, building, pytorch, radeon, toolchain, triton

TOPICS = (pytorch, triton, toolchain, radeon, backends, building)  # causes before their effects
FAULTS = tuple(value for topic in TOPICS for value in vars(topic).values() if isinstance(value, Fault))
