"""Orders backends by their times, for auto and for the benchmark's winner. Needs no torch."""

from __future__ import annotations

from collections.abc import Mapping

# Which of these `sdpa` runs depends on the process: PyTorch's preference for cuDNN is lost for good when ComfyUI's
# attention is the first to run. So a time measured for `sdpa` may not hold later, and theirs do.
FORCED_SDPA_NAMES = ("sdpa_flash", "sdpa_efficient", "sdpa_cudnn")
SAME_KERNEL = 1.15
# The pack's kernels look for NaN as they write. Any other's output is summed by the guard, which no timing includes.
SELF_CHECKING_NAMES = (
    "fa2_triton",
    "sage_triton",
    "sage_triton_32x16",
    "sage_triton_fp8",
    "sage_triton_int8",
    "sparse_triton",
)
CHECK_SECONDS = 20e-6  # per call, measured in a step of SDXL on an H200


def kernel_behind_sdpa(seconds: Mapping[str, float], all_were_timed: bool) -> str | None:
    """The forced kernel that `sdpa` yields to: the best one. If some were left out, it must also be about as fast."""
    best = min((name for name in FORCED_SDPA_NAMES if name in seconds), key=seconds.__getitem__, default=None)
    if best is None or "sdpa" not in seconds:
        return None
    return best if all_were_timed or seconds[best] <= SAME_KERNEL * seconds["sdpa"] else None


def fastest_first(seconds: Mapping[str, float]) -> list[str]:
    """For the times of all that can run."""
    kernel = kernel_behind_sdpa(seconds, all_were_timed=True)
    times = {**seconds, "sdpa": max(seconds["sdpa"], seconds[kernel])} if kernel else seconds
    return sorted(
        times, key=lambda name: (times[name] + CHECK_SECONDS * (name not in SELF_CHECKING_NAMES), name == "sdpa")
    )
