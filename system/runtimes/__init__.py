"""Loads and starts compiled kernels through the GPU's own runtime, by ctypes, so that no C compiler is needed."""
