"""The Triton kernels, their launchers and their per-GPU configs. Importing this loads no Triton."""

KERNEL_VERSION = 1  # Raise it when a change makes stored tunings stale.
MAX_HEAD_SIZE = 256
SPARSE_BLOCK = 64  # rows. With 128, the test bed's clips lose 2 dB at the same density.
