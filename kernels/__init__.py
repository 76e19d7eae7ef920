"""The Triton kernels, their launchers and their per-GPU configs. Importing this loads no Triton."""
