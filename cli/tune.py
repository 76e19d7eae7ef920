"""`attention-pack tune`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from ..attention_backends import status
from ..attention_backends.state import tuned_tiles
from ..system.errors import UserError
from ..system.gpu import every_device
from ..tools.harness.machine import find_device
from ..tools.harness.shapes import split_names
from ..tools.tuning import config_exchange
from ..tools.tuning.report import CANCELLED
from ..tools.tuning.searches import BACKEND_OF_KERNEL
from ..tools.tuning.tuner import DEFAULT_BUDGET, DEFAULT_SHAPES, Options, Tuner
from . import EXIT_INTERRUPTED
from .measuring import add_workload_arguments, on_interrupt, workloads
from .progress import ProgressLine

EVERY_BACKEND = "all"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser, DEFAULT_SHAPES)
    parser.add_argument(
        "--backends",
        nargs="+",
        action="extend",
        metavar="NAME",
        help=f"whose tiles to search (default: {', '.join(BACKEND_OF_KERNEL.values())})",
    )
    parser.add_argument(
        "--budget", type=float, default=DEFAULT_BUDGET, metavar="SECONDS", help="when to stop (default: %(default)g)"
    )
    parser.add_argument("--fresh", action="store_true", help="measure everything again, instead of resuming")
    parser.add_argument(
        "--start-from",
        metavar="FAMILY",
        help="search from that family's config, such as unknown, and meet this GPU's only in the final",
    )
    instead = parser.add_argument_group("instead of tuning").add_mutually_exclusive_group()
    instead.add_argument("--export", type=Path, metavar="FILE", help="write the tuned tiles as a config file")
    instead.add_argument("--import", dest="source", type=Path, metavar="FILE", help="use such a config file")
    instead.add_argument("--reset", action="store_true", help="go back to the shipped config and measurements")
    instead.add_argument(
        "--restore",
        nargs="?",
        const=EVERY_BACKEND,
        metavar="BACKEND",
        help="bring back a backend that the guard has set aside, or all of them; without --device, on every GPU",
    )


def run(args: argparse.Namespace) -> int:
    if args.export or args.source or args.reset or args.restore is not None:
        result, text = _manage(args)
        print(json.dumps(result) if args.json else text)
        return 0
    chosen, kernels = workloads(args, DEFAULT_SHAPES), _kernels(args.backends or [])
    named = split_names(args.backends or [])
    options = Options(chosen, kernels, args.budget, args.device, args.jobs, args.start_from, args.fresh, named=named)
    with ProgressLine() as progress:
        tuner = Tuner(options, progress)
        with on_interrupt(lambda *_: tuner.cancel()):
            report = tuner.run()
    print(json.dumps(report.as_dict(), indent=2) if args.json else report.as_text())
    return EXIT_INTERRUPTED if report.state == CANCELLED else int(bool(report.faults))


def _kernels(texts: list[str]) -> list[str]:
    kernel_of = {backend: kernel for kernel, backend in BACKEND_OF_KERNEL.items()}
    names = [name for word in split_names(texts) for name in (kernel_of if word == EVERY_BACKEND else [word])]
    for name in names:
        if name not in kernel_of:
            raise UserError(f"{name[:80]!r} has no tiles to search. Name some of: {', '.join(kernel_of)}.")
    return [kernel_of[name] for name in dict.fromkeys(names or kernel_of)]


def _manage(args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    device = find_device(args.device)
    if args.export:
        config_exchange.export_config(device, args.export)
        return {"exported": str(args.export)}, f"Wrote {args.export}. Others use it with `tune --import`."
    if args.source:
        path = config_exchange.import_config(device, args.source)
        caveat = " The tiles that were tuned here still go first." if tuned_tiles.saved(device) else ""
        return {"imported": str(path)}, f"The config is now at {path}, and in use.{caveat}"
    if args.reset:
        config_exchange.reset(device)
        return {"reset": True}, "This GPU is back on the shipped config and measurements."
    name = None if args.restore == EVERY_BACKEND else args.restore
    restored = sum(
        status.restore(each, name, for_good=True) for each in ([device] if args.device else every_device(device))
    )
    return {"restored": restored}, "Brought back." if restored else "Nothing was set aside."
