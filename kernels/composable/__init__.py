"""Composable Kernel's forward kernels, as `build-ck --kernels` compiled them. They need neither Triton nor a wheel."""

# Those that flash-attention allows at the pinned revision.
ARCHS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200", "gfx1201")
DTYPES = ("fp16", "bf16")
HEAD_SIZES = (64, 128)
