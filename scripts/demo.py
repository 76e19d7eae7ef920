"""Starts a ComfyUI with the pack, samples a small built-in model through the selector, and runs the benchmark."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from environment import ROOT, rerun_in_venv, set_up

BACKENDS = ("auto", "fa2_triton", "sage_triton")
BENCHMARK_WORKFLOW = ROOT / "example_workflows" / "api" / "benchmark.json"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-setup", action="store_true", help="use this Python as it is, with COMFYUI_PATH")
    parser.add_argument("--serve", action="store_true", help="leave ComfyUI running afterwards, until Ctrl+C")
    args = parser.parse_args()
    if not args.no_setup:
        set_up("requirements.txt")
        return rerun_in_venv(__file__)

    import torch

    from sandbox.comfy_server import start_server

    gpu = torch.cuda.is_available()
    where = torch.cuda.get_device_name() if gpu else "the CPU, where Triton's interpreter runs the kernels"
    print(f"Starting ComfyUI on {where}.", flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as base, start_server(Path(base), gpu=gpu) as server:
        sample_through_selector(server)
        run_benchmark(server)
        if args.serve:
            print(f"\nComfyUI is at {server.url}. Press Ctrl+C to stop it.", flush=True)
            server.process.wait()
    return 0


def sample_through_selector(server: Any) -> None:
    from sandbox.prompts import latent_of, relative_error, sampling_prompt

    print("\nSampling a small Flux with random weights: model -> Attention Selector -> KSampler", flush=True)
    unpatched = latent_of(server.run(sampling_prompt("flux")))
    for backend in BACKENDS:
        result = server.run(sampling_prompt("flux", {"backend": backend}))
        [report] = result.of("attention_pack.ran")
        calls = ", ".join(f"{count} calls on {name}" for name, count in report["calls"].items())
        error = relative_error(latent_of(result), unpatched)
        print(f"  {backend:<12} {calls}; the latent is {error:.2%} from the unpatched run's", flush=True)
        for note in report["notes"]:
            print(f"    {note}")


def run_benchmark(server: Any) -> None:
    print(f"\nRunning {BENCHMARK_WORKFLOW.relative_to(ROOT).as_posix()}", flush=True)
    result = server.run(json.loads(BENCHMARK_WORKFLOW.read_text(encoding="utf-8")))
    for output in result.outputs.values():
        print(*output.get("text", ()), sep="\n")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # A Windows code page lacks some signs.
    with contextlib.suppress(KeyboardInterrupt):
        sys.exit(main())
