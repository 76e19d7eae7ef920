"""Installs what the checks need, then runs the linters and the quick tests. Given pytest's arguments, only pytest."""

from __future__ import annotations

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from environment import ROOT, reach_test_helpers, rerun_in_venv, run, set_up

MAX_WORKERS = 4  # Each may start a ComfyUI and a browser.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--no-setup", action="store_true", help="use this Python as it is")
    parser.add_argument("--lint", action="store_true", help="run only ruff, import-linter and mypy")
    parser.add_argument("--slow", action="store_true", help="add the slow tests: compiles, emulator, browser, installs")
    parser.add_argument("--setup-only", action="store_true", help="install what the checks need, and run none")
    args, pytest_args = parser.parse_known_args()
    if not args.no_setup:
        set_up("requirements.txt", "requirements-dev.txt")
    if args.setup_only:
        return 0
    if not args.no_setup:
        return rerun_in_venv(__file__)

    passed = {}
    if not pytest_args:
        passed["ruff check"] = passes("ruff", "check")
        passed["ruff format"] = passes("ruff", "format", "--check")
        passed |= package_checks()
    if not args.lint:
        os.environ["ATTENTION_PACK_CHROMIUM"] = chromium()
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each server and child would compile its sources anew.
        passed["pytest"] = passes("pytest", *(pytest_args or whole_run(args.slow)))
        if not pytest_args and not args.slow:
            print("The slow tests were left out. --slow adds them.")
    if failed := [name for name, ok in passed.items() if not ok]:
        print(f"Failed: {', '.join(failed)}")
    return bool(failed)


def whole_run(slow: bool) -> list[str]:
    workers = str(min(os.cpu_count() or 1, MAX_WORKERS))
    # Kept in order, a folder's files share its server and its browser.
    spread = ["-n", workers, "--dist=loadfile", "--no-loadscope-reorder"]
    return ["-q", *spread, "--durations=10", *([] if slow else ["-m", "quick or not slow"])]


def passes(*command: str, folder: Path = ROOT) -> bool:
    print(f"== {' '.join(command)}", flush=True)
    return subprocess.run([sys.executable, "-m", *command], cwd=folder, check=False).returncode == 0


def package_checks() -> dict[str, bool]:
    from sandbox.comfy_server import copy_pack

    # Both name a package after its folder, and the checkout's can be called anything.
    with tempfile.TemporaryDirectory() as folder:
        copy_pack(Path(folder, "attention_pack"))
        options = ["--config-file", str(ROOT / "pyproject.toml"), "--cache-dir", str(ROOT / ".mypy_cache")]
        print("== lint-imports", flush=True)
        linter = "from importlinter.cli import lint_imports_command as main; main()"  # It has no __main__.
        command = [sys.executable, "-c", linter, str(ROOT / "pyproject.toml"), "--no-cache", "--no-logo"]
        return {
            "import-linter": subprocess.run(command, cwd=folder, check=False).returncode == 0,
            "mypy": passes("mypy", *options, "-p", "attention_pack", folder=Path(folder)),
        }


def chromium() -> str:
    """The path of an installed browser. Failing that, Debian's or Playwright's is installed."""
    reach_test_helpers()
    from playwright.sync_api import sync_playwright

    from support.browser import BROWSERS

    edge = Path(os.environ.get("PROGRAMFILES(X86)", ""), "Microsoft/Edge/Application/msedge.exe")
    if found := os.environ.get("ATTENTION_PACK_CHROMIUM") or next(
        filter(None, map(shutil.which, [*BROWSERS, edge])), ""
    ):
        return str(found)
    if sys.platform == "linux" and os.geteuid() == 0 and _is_debian():
        run("apt-get", "update", "-qq")
        packages = ["--no-install-recommends", "chromium", "fonts-liberation"]
        run("apt-get", "install", "-y", "-qq", *packages, env={**os.environ, "DEBIAN_FRONTEND": "noninteractive"})
        return "/usr/bin/chromium"
    run(sys.executable, "-m", "playwright", "install", "--no-shell", "chromium")
    with sync_playwright() as playwright:
        return playwright.chromium.executable_path


def _is_debian() -> bool:
    # Ubuntu's package of the same name is only a stub for a snap.
    return Path("/etc/os-release").exists() and platform.freedesktop_os_release().get("ID") == "debian"


if __name__ == "__main__":
    sys.exit(main())
