"""The child's side of the trials: each of these may hang or kill its process."""

from __future__ import annotations

import contextlib
import importlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ...system import gpu, rocm


def import_torch() -> bool:
    """Returns whether torch.distributed is there."""
    import torch

    return bool(torch.distributed.is_available())


def list_gpus() -> list[dict[str, Any]]:
    import torch

    torch.cuda.init()  # Raises with the reason, where is_available() only says no.
    return [asdict(gpu.detect(torch.device("cuda", index))) for index in range(torch.cuda.device_count())]


def run_torch_kernel() -> None:
    import torch

    ones = torch.ones(16, 16, device="cuda")
    if (total := (ones @ ones).sum().item()) != 16**3:
        raise RuntimeError(f"a product of matrices gave {total} and not {16**3}")


def import_triton() -> None:
    importlib.import_module("torch")  # Triton takes the GPU's runtime that torch has loaded.
    importlib.import_module("triton.language")


def compile_tritons_helper() -> None:
    rocm.prepare_triton()
    import_triton()
    with output_in_errors():
        importlib.import_module("triton").runtime.driver.active.get_current_target()


def list_set_aside() -> dict[str, str]:
    import torch

    from ...attention_backends import status

    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    causes: dict[str, str] = {}
    for each in gpu.every_device(device):
        for row in status.set_aside(each):
            causes.setdefault(row["backend"], row["cause"] if each == device else f"{row['cause']} on {each}")
    return causes


def load_flash_extension() -> None:
    # By itself, since flash_attn on ROCm hides this failure by turning to its Triton kernels.
    importlib.import_module("torch")
    importlib.import_module("flash_attn_2_cuda")


@contextlib.contextmanager
def output_in_errors() -> Iterator[None]:
    """Triton's error says only that the compiler failed. Why, the compiler printed."""
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            for stream in saved:
                os.dup2(output.fileno(), stream)
            yield
        except Exception as error:
            output.seek(0)
            raise RuntimeError(f"{output.read()}\n{type(error).__name__}: {error}".strip()) from error
        finally:
            for stream, original in saved.items():
                os.dup2(original, stream)
                os.close(original)
