"""Runs Python so that the pack takes a Hopper for a GeForce, and runs that card's kernels and tiles.

    python scripts/as_geforce.py sm89 -m pytest -m gpu
    python scripts/as_geforce.py sm86 . bench --shapes wan-480p

Hopper has the same `mma.sync` instructions, so results are the card's own. Times are not: Hopper sums in float32 at
full rate, and has no FP8 `mma.sync`.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=["sm86", "sm89", "sm120"], help="an RTX 30, 40 or 50")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="Python's arguments")
    args = parser.parse_args()
    # Every child process must agree on the GPU, so the change is made as Python starts.
    folders = [str(Path(__file__).resolve().with_name("geforce_site")), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "AS_GEFORCE": args.target, "PYTHONPATH": os.pathsep.join(filter(None, folders))}
    environment["DISABLE_MMA_V3"] = "1"  # Other packs' Triton kernels are held to the same instructions.
    return subprocess.run([sys.executable, *args.command], env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
