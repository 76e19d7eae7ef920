"""A child process in which Triton compiles. Without a GPU, the tests' own process only interprets."""

import multiprocessing
import os
import runpy
from concurrent.futures import ProcessPoolExecutor

import pytest

from sandbox.locations import ROOT


def _start():
    for variable in ("TRITON_INTERPRET", "TRITON_OVERRIDE_ARCH"):
        os.environ.pop(variable, None)
    runpy.run_path(str(ROOT / "__main__.py"))["load_package"]()


@pytest.fixture(scope="module")
def compiling():
    """compiling(function, *arguments) calls a function of `support` or of the package in that child."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start) as pool:
        yield lambda function, *arguments, **options: pool.submit(function, *arguments, **options).result()
