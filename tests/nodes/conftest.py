import support.comfyui  # noqa: F401
