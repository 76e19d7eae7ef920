import sandbox.comfyui  # noqa: F401
