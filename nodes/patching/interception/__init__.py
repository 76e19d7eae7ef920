"""Intercepting attention: ComfyUI's override, PyTorch's function, and compiled graphs."""
