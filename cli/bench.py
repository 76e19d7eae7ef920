"""`attention-pack bench`."""

from __future__ import annotations

import argparse
import signal

from ..system.errors import UserError
from ..tools.benchmark import tables
from ..tools.benchmark.measure import DEFAULT_SECONDS, DEFAULT_SHAPES, INTERRUPTED, measure
from ..tools.benchmark.report import PRECISIONS
from ..tools.harness.lineup import PATCHED_SAGE, parse_backends
from . import EXIT_INTERRUPTED
from .measuring import add_workload_arguments, on_interrupt, workloads
from .progress import ProgressLine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser, DEFAULT_SHAPES)
    parser.add_argument(
        "--backends",
        nargs="+",
        action="extend",
        metavar="NAME",
        help=f"names or all (the default); all,-sdpa_math leaves one out. {PATCHED_SAGE} adds the installed "
        "sageattention 1.0.6 with the tile that Radeon users patch in. sparse adds sparse attention at a few "
        "settings; sparse_triton@0.1 sets a max_error, and sparse_triton@10%% a density",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=DEFAULT_SECONDS,
        help="how long to time each backend on each shape (default: %(default)s)",
    )
    parser.add_argument(
        "--lowest-precision",
        choices=PRECISIONS,
        default="int8",
        help="the least exact kind of backend that may win (default: %(default)s)",
    )
    parser.add_argument("--markdown", action="store_true", help="print the result as Markdown, to paste into a forum")


def run(args: argparse.Namespace) -> int:
    if args.json and args.markdown:
        raise UserError("Give either --json or --markdown.")
    backends, chosen = parse_backends(args.backends or []), workloads(args, DEFAULT_SHAPES)
    with ProgressLine() as progress, on_interrupt(signal.default_int_handler):
        report = measure(chosen, backends, args.seconds, args.lowest_precision, args.device, progress, jobs=args.jobs)
    write = tables.as_markdown if args.markdown else tables.as_text
    print(report.as_json() if args.json else write(report), end="")
    return EXIT_INTERRUPTED if any(note.startswith(INTERRUPTED) for note in report.notes) else int(report.found_fault)
