"""The disk space that a build may use."""

from __future__ import annotations

import os
import shutil
from pathlib import Path


def free_disk(folder: Path) -> int:
    """0 on a drive that does not exist."""
    existing = next((path for path in (folder, *folder.parents) if os.path.exists(path)), None)
    return shutil.disk_usage(existing).free if existing else 0
