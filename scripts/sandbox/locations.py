"""Where the checkout and the ComfyUI to run are. Needs nothing installed: the set-up script reads it too."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DOWNLOADED_COMFYUI = ROOT / ".comfyui"


def comfyui_path() -> Path:
    path = Path(os.environ.get("COMFYUI_PATH") or DOWNLOADED_COMFYUI).resolve()
    if not (path / "comfy" / "samplers.py").is_file():
        raise FileNotFoundError(
            f"There is no ComfyUI in {path}. Point COMFYUI_PATH at one, "
            "or unset it and run scripts/run_tests.py, which downloads one."
        )
    return path
