"""Every fault that the doctor knows. Each topic's module holds its faults, and the check that finds them."""

from __future__ import annotations

from ..findings import Fault
from . import backends, building, crashes, kitchen, memory, pytorch, radeon, toolchain, triton, unexplained, zluda

TOPICS = (pytorch, zluda, triton, toolchain, radeon, kitchen, backends, building)  # causes before their effects
ONLY_IN_ERRORS = (memory, crashes, unexplained)
FAULTS = tuple(value for topic in TOPICS + ONLY_IN_ERRORS for value in vars(topic).values() if isinstance(value, Fault))
