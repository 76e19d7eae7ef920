import sys

# Its compiler is set up on Linux alone.
collect_ignore = [] if sys.platform == "linux" else ["test_build_ck_kernels.py"]
