"""ComfyUI Manager's install step: it brings a Triton that compiles the bundled kernels, and replaces nothing.

It never fails the install, since the pack runs on SDPA without Triton.
"""

from __future__ import annotations

import importlib
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).with_name("__main__.py")))["load_package"]()
    print(f"Attention Pack: {importlib.import_module('attention_pack.system.install').provide_triton(sys.platform)}")
