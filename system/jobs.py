"""How many compilers this machine can run at once."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

BYTES_PER_JOB = 2**30  # torch and LLVM, with room to spare
JOBS_IN_UNKNOWN_MEMORY = 4
CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def free_memory() -> int:
    """0 without psutil."""
    try:
        import psutil
    except ImportError:
        return 0
    limits = [int(psutil.virtual_memory().available)]
    for path in CONTAINER_LIMITS:  # A container sees the host's memory, and is killed at its own limit.
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(path.read_bytes()))
    return min(limits)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_jobs(most: int, spare_cores: int = 0) -> int:
    """For processes that compile Triton kernels."""
    fit = memory // BYTES_PER_JOB if (memory := free_memory()) else JOBS_IN_UNKNOWN_MEMORY
    return max(1, min(usable_cores() - spare_cores, fit, most))
