"""What the tests share. The server and the small models are in scripts/sandbox/, since the demo uses them too."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "scripts"))  # A test's child process knows only tests/.
