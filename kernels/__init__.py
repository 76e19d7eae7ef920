"""The Triton kernels, their launchers and their per-GPU configs. Importing this loads no Triton."""

KERNEL_VERSION = 1  # Raise it when a change makes stored tunings stale.
FAMILY_REVISIONS = dict.fromkeys(["ampere", "ada", "hopper", "rtx50"], 1)  # added where a change did so for these alone
MAX_HEAD_SIZE = 256
MAX_WIDE_HEAD_SIZE = 1024  # of `fa2`, which runs larger heads than the above on the kernels in `wide`
WIDE_SPAN = 128  # There, so many keys share a peak, and so many channels of V a program.
# A bias this far below its row's largest hides the key. fp16's lowest value, -65504, has to count.
HIDING_GAP = 60_000.0
SPARSE_BLOCK = 64  # rows. With 128, the test bed's clips lose 2 dB at the same density.


def is_wide(*head_sizes: int) -> bool:
    return max(head_sizes) > MAX_HEAD_SIZE
