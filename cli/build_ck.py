"""`attention-pack build-ck`: builds Composable Kernel's kernels, or flash-attention's wheel, for an AMD card."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

from ..system.errors import UserError
from ..system.jobs import default_jobs, free_memory, usable_cores
from ..system.shell import SHELLS, current_shell
from ..tools.doctor.gather import gather
from ..tools.doctor.report import describe
from ..tools.doctor.snapshot import Snapshot
from ..tools.doctor.trials import Runner, find_gpus
from ..tools.flash_build.build import build
from ..tools.flash_build.kernels import build as kernels
from ..tools.flash_build.kernels.instances import VARIANTS, choose_variants
from ..tools.flash_build.plan import make_plan
from ..tools.flash_build.request import BACKENDS, COMPOSABLE_KERNEL, Request, choose_archs, fitting_jobs, folder_name

RESULT_VERSION = 1
FOLDER_NAME = "attention-pack-build"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kernels", action="store_true", help="build only the forward kernels, in minutes; they then serve flash_ck"
    )
    parser.add_argument("--only", metavar="NAMES", help=f"with --kernels, some of {','.join(VARIANTS)} (default: all)")
    parser.add_argument(
        "--backend", choices=BACKENDS, default="ck", help="Composable Kernel (default), or AMD's Triton kernels"
    )
    parser.add_argument("--arch", help="the card, such as gfx1100, or several with commas (default: the one here)")
    parser.add_argument(
        "--source",
        metavar="FOLDER",
        help="a checkout of flash-attention, or with --kernels of Composable Kernel (default: fetch a pinned revision)",
    )
    parser.add_argument(
        "--folder", help=f"for the source, the log and the wheel (default: {FOLDER_NAME} in your home, or on C:)"
    )
    parser.add_argument("--jobs", type=int, help="files to compile at once (default: as many as fit in free memory)")
    parser.add_argument(
        "--dry-run", action="store_true", help="check the toolchain, and print the environment and commands"
    )
    parser.add_argument("--shell", choices=("auto", *SHELLS), default="auto", help="the shell to write commands for")


def run(args: argparse.Namespace) -> int:
    if args.jobs is not None and args.jobs < 1:
        raise UserError(f"--jobs must be 1 or more, not {args.jobs}.")
    if args.kernels and args.backend != COMPOSABLE_KERNEL:
        raise UserError(f"--kernels builds Composable Kernel's, so leave out --backend {args.backend}.")
    if args.only is not None and not args.kernels:
        raise UserError("--only goes with --kernels.")
    variants = choose_variants(args.only)
    snapshot = gather(current_shell(args.shell))
    if args.arch is not None:
        choose_archs(args.backend, args.arch, snapshot)  # Refuse before the wait for torch.
    snapshot = replace(snapshot, trials=find_gpus(Runner()))
    request = _request(args, snapshot)
    if args.kernels:
        plan = kernels.make_plan(request, snapshot)
        outcome = kernels.build(request, variants, snapshot, plan, args.dry_run, _say)
    else:
        plan = make_plan(request, snapshot)
        outcome = build(request, snapshot, plan, args.dry_run, _say)

    if args.json:
        planned = {"environment": plan.variables, "path": plan.path, "commands": [step.command for step in plan.steps]}
        result = {"version": RESULT_VERSION, "backend": request.backend, "archs": request.archs, **planned}
        print(json.dumps({**result, **asdict(outcome)}, indent=2))
    else:
        sections = ["\n".join(plan.script(snapshot.shell))] if args.dry_run else []
        sections += [*(describe(asdict(finding)) for finding in outcome.findings), outcome.message]
        if outcome.install:
            also = " Set the variables where ComfyUI starts." if outcome.install[1:] else ""
            sections.append("\n    ".join([f"Close ComfyUI, and install it.{also}", *outcome.install]))
        print("\n\n".join(sections))
    return 0 if outcome.ok else 1


def _request(args: argparse.Namespace, snapshot: Snapshot) -> Request:
    archs = choose_archs(args.backend, args.arch, snapshot)
    # On Windows the path has to be short and plain, which a user's own folder often is not.
    parent = os.environ.get("SYSTEMDRIVE", "C:") + "\\" if snapshot.windows else "~"
    folder = _absolute(args.folder or os.path.join(parent, FOLDER_NAME))
    name = folder_name(args.backend, archs, snapshot.torch.version if snapshot.torch else "")
    jobs = default_jobs(most=usable_cores()) if args.kernels else fitting_jobs(free_memory(), usable_cores())
    return Request(
        backend=args.backend,
        archs=archs,
        folder=folder / (kernels.FOLDER_NAME if args.kernels else name),
        run=time.strftime("%Y%m%d-%H%M%S"),
        jobs=args.jobs or jobs,
        checkout=None if args.source is None else _absolute(args.source),
    )


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
