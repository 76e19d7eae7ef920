import sys

from support.compiling import compiling

__all__ = ["compiling"]

collect_ignore = [] if sys.platform == "linux" else ["test_driver.py"]  # Its HIP runtime is a Linux library.
