"""The `attention-pack` command. Each verb is a module here with `add_arguments(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import errno
import importlib
import io
import os
import sys
from collections.abc import Sequence

from .. import __version__
from ..system import child, portable
from ..system.command import pack_command
from ..system.errors import UserError

VERBS = {
    "bench": "time every backend that runs here, and check its output",
    "tune": "search for the fastest correct configs on this GPU",
    "verify": "compile the shipped configs for a named GPU, without that GPU",
    "doctor": "find what is wrong with this set-up, or in a log",
    "build-ck": "build Composable Kernel's attention for a Radeon: with --kernels in minutes, or else as a wheel",
    "private-triton": "give the bundled kernels a Triton of their own, and leave the installed one alone",
}
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130
EXIT_READER_GONE = 141


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words == [child.SERVE_FLAG]:
        return child.serve(__name__.rpartition(".")[0])
    portable.hide_user_packages()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A Windows code page cannot print every path.

    parser = argparse.ArgumentParser(prog="attention-pack", description="Fast, checked attention for ComfyUI.")
    parser.add_argument("--version", action="version", version=__version__)
    verbs = parser.add_subparsers(dest="verb", required=True)
    try:
        for name, summary in VERBS.items():
            verb_parser = verbs.add_parser(name, help=summary, description=summary)
            # Only the chosen verb is imported: the doctor has to start where torch does not.
            if words[:1] == [name]:
                verb = importlib.import_module(f".{name.replace('-', '_')}", __name__)
                verb_parser.add_argument("--json", action="store_true", help="print the result as JSON")
                verb.add_arguments(verb_parser)
                verb_parser.set_defaults(run=verb.run)
        args = parser.parse_args(words)
        code = int(args.run(args))
        sys.stdout.flush()
        return code
    except UserError as error:
        print(f"attention-pack: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except ModuleNotFoundError as error:
        print(f"attention-pack: {error}. Use ComfyUI's own Python, or run `{pack_command('doctor')}`.", file=sys.stderr)
        return EXIT_BAD_INPUT
    except OSError as error:
        # As under `| head`. Windows calls a closed pipe an invalid argument.
        if error.errno != errno.EPIPE and (os.name, error.errno, error.filename) != ("nt", errno.EINVAL, None):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        return EXIT_READER_GONE
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
