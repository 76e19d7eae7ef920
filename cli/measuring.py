"""What `bench` and `tune` share."""

from __future__ import annotations

import argparse
import contextlib
import signal
from collections.abc import Callable, Iterator
from pathlib import Path

from ..tools.harness.compile_pool import MOST_JOBS
from ..tools.harness.shapes import NAMED_SHAPES, SHAPE_SYNTAX, parse_shapes
from ..tools.harness.workload import Workload


def add_workload_arguments(parser: argparse.ArgumentParser, default_shapes: str) -> None:
    parser.add_argument(
        "--shapes",
        nargs="+",
        action="extend",
        metavar="SHAPE",
        help=f"{', '.join(NAMED_SHAPES)}, all, or {SHAPE_SYNTAX}. Add :bf16 for another dtype, "
        f"or :pad25 to mask the last 25%% of the keys; docs/benchmark.md has more (default: {default_shapes})",
    )
    parser.add_argument(
        "--capture",
        nargs="+",
        action="extend",
        type=Path,
        metavar="PATH",
        help="replay a file that the Capture node saved, or a folder of them",
    )
    parser.add_argument("--device", help="cuda:N, on Radeon too, or cpu (default: the first GPU)")
    parser.add_argument(
        "--jobs",
        type=int,
        choices=range(1, MOST_JOBS + 1),
        metavar="N",
        help=f"how many kernels to compile at once, up to {MOST_JOBS} (default: by cores and free memory)",
    )


def workloads(args: argparse.Namespace, default_shapes: str) -> list[Workload]:
    if not args.capture:
        return parse_shapes(args.shapes or [default_shapes])
    from ..tools.harness import captures  # It needs torch, which takes seconds to load.

    return [*parse_shapes(args.shapes or []), *(found for path in args.capture for found in captures.find(path))]


@contextlib.contextmanager
def on_interrupt(handler: Callable[..., object]) -> Iterator[None]:
    """For Ctrl+C and for a request to terminate, either of which should leave no child process behind."""
    earlier = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous)
