"""Waits for a device, and times calls on it: for auto's race, the benchmark and the tuner."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

import torch

SHORTEST = 1e-9


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds_per_call(run: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """Of so many back to back. Wherever the GPU has to wait for Python, that counts."""
    if calls > 1 and device.type == "cuda":
        stream = torch.cuda.current_stream(device)
        run()  # As in a model, the GPU is busy when the first call is made.
        begun = stream.record_event(torch.cuda.Event(enable_timing=True))
        for _ in range(calls):
            run()
        ended = stream.record_event(torch.cuda.Event(enable_timing=True))
        synchronize(device)
        return max(begun.elapsed_time(ended) / 1e3, SHORTEST) / calls
    synchronize(device)
    start = perf_counter()
    for _ in range(calls):
        run()
    synchronize(device)
    return max(perf_counter() - start, SHORTEST) / calls
