"""The pack's entries in ComfyUI's settings."""
