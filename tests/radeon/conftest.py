import sys

from support.compiling import compiling

__all__ = ["compiling"]

# Their HIP runtime is a Linux library.
collect_ignore = [] if sys.platform == "linux" else ["test_driver.py", "test_composable_kernel.py"]
