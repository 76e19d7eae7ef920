"""A disk on which files can be made and deleted, but no byte can be kept."""

import contextlib
import errno
import os
from unittest import mock


@contextlib.contextmanager
def full_disk():
    with mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        yield


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}
