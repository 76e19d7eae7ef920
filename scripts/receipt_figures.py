"""Holds the receipt against the timing of every call, and measures what it costs, on models of real size.

The weights are random and made on the GPU, so nothing is downloaded. Run it with ComfyUI's Python and COMFYUI_PATH.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from typing import Any

from environment import load_pack


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--models", default="sdxl,flux", help="which to sample")
    parser.add_argument("--backend", default="sdpa_cudnn", help="which to select")
    parser.add_argument("--steps", type=int, default=10, help="of each run")
    parser.add_argument("--rounds", type=int, default=5, help="how often runs with and without the receipt take turns")
    parser.add_argument("--tiny", action="store_true", help="use the tests' small models, to try the script on a CPU")
    args = parser.parse_args()
    load_pack()
    import torch

    import sandbox.comfyui  # noqa: F401
    from sandbox.full_models import FULL_MODELS
    from sandbox.random_models import build
    from sandbox.tiny_models import RECIPES

    for name in args.models.split(","):
        full = FULL_MODELS[name]
        with torch.inference_mode():
            built = build(RECIPES.get(name, RECIPES["unet"]) if args.tiny else full.recipe, full.dtype)
            print(full.description, flush=True)
            for line in measure(built, full.cfg, args):
                print(f"  {line}", flush=True)


def measure(built: Any, cfg: float, args: argparse.Namespace) -> Iterator[str]:
    from attention_pack.attention_backends.calls.timer import synchronize
    from attention_pack.nodes.patching.forward_pass.selection import Selection
    from attention_pack.nodes.patching.forward_pass.swaps import swapped
    from attention_pack.nodes.patching.models.patch import patch_model
    from attention_pack.nodes.patching.timing import baseline, clock
    from sandbox.random_models import sample

    reports: list[dict[str, Any]] = []

    def seconds(with_receipt: bool = True, first_step: int = 0) -> float:
        selection = Selection(args.backend, start_step=first_step)
        model = patch_model(built.model, selection, node_id="1" if with_receipt else None, on_report=reports.append)
        begun = time.perf_counter()
        sample(built, model, steps=args.steps, cfg=cfg)
        synchronize(model.load_device)
        return time.perf_counter() - begun

    seconds(with_receipt=False)
    with swapped([(baseline, "TIME_SHARE", 1)]):  # as after many runs
        seconds()
    yield reports[-1]["receipt"]["text"]
    for sketch, each in baseline.BASELINE.known.items():
        who = sketch.backend.name if sketch.backend else "ComfyUI's own"
        yield f"{who} on {[list(shape) for shape in sketch.shapes[:2]]}: {1e6 * (each or 0):.0f} µs a call."
    seconds(first_step=args.steps - 1)
    seconds(first_step=args.steps - 1)
    yield f"With all steps but one on ComfyUI's attention: {reports[-1]['receipt']['attention_seconds']:.3f} s."
    with swapped([(clock, "LARGE_QUERY", 0)]):
        seconds()
    yield f"With every call timed: {reports[-1]['receipt']['attention_seconds']:.3f} s."
    plain, shown = zip(*[(seconds(with_receipt=False), seconds()) for _ in range(args.rounds)], strict=True)
    yield f"The receipt's cost: {min(shown) / min(plain) - 1:+.1%}, by the best of {args.rounds} runs each."


if __name__ == "__main__":
    main()
