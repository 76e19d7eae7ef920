"""What the pack's nodes share in ComfyUI's menus."""

CATEGORY = "Attention Pack"
