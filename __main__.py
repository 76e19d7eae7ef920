"""Makes `python <clone> <verb>` work with nothing installed. Child processes start here too."""

import importlib
import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent


def load_package() -> None:
    """Import this folder as `attention_pack`, whatever it is called on disk."""
    # Left on the path, our `nodes` would shadow ComfyUI's.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
    if "attention_pack" in sys.modules:
        return
    spec = importlib.util.spec_from_file_location("attention_pack", ROOT / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


if __name__ == "__main__":
    load_package()
    sys.exit(importlib.import_module("attention_pack.cli").main())
