"""The memory, cores and disk that a build may use."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def free_memory() -> int:
    """0 without psutil, which the toolchain check then asks for."""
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


def free_disk(folder: Path) -> int:
    """0 on a drive that does not exist."""
    existing = next((path for path in (folder, *folder.parents) if os.path.exists(path)), None)
    return shutil.disk_usage(existing).free if existing else 0
