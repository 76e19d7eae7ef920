"""`attention-pack doctor`: what is wrong with this set-up, or in a log."""

from __future__ import annotations

import argparse
import functools
import json
import sys

from .. import __version__
from ..system.errors import UserError
from ..system.shell import SHELLS, current_shell
from ..tools.doctor.examine import examine_log, examine_machine
from ..tools.doctor.trials import DEFAULT_SECONDS, LONGEST_SECONDS, Runner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--log", metavar="FILE", help="name the known failures in a ComfyUI or build log (up to 1 GiB)")
    parser.add_argument("--shell", choices=("auto", *SHELLS), default="auto", help="the shell to write commands for")
    parser.add_argument(
        "--time-limit",
        type=float,
        default=DEFAULT_SECONDS,
        metavar="SECONDS",
        help="for each test call (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    if not 0 < args.time_limit <= LONGEST_SECONDS:
        raise UserError(f"--time-limit must be above 0 and at most {LONGEST_SECONDS} seconds, not {args.time_limit:g}.")
    if args.log == "":
        raise UserError("--log needs the name of a file, such as ComfyUI's user/comfyui.log.")
    shell = current_shell(args.shell)
    if args.log:
        report = examine_log(shell, args.log)
    else:
        report = examine_machine(shell, Runner(args.time_limit, functools.cache(_announce)), __version__)
    print(json.dumps(report, indent=2) if args.json else report["text"])
    return 1 if report["faults"] else 0


def _announce(step: str) -> None:
    if sys.stderr.isatty():
        print(f"Trying {step}...", file=sys.stderr)
