"""Holds the receipt against the timing of every call, and measures what it costs, on models of real size.

The weights are random and made on the GPU, so nothing is downloaded. Run it with ComfyUI's Python and COMFYUI_PATH.
"""

from __future__ import annotations

import argparse
import statistics
import time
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

    import support.comfyui  # noqa: F401
    from support.full_models import FULL_MODELS
    from support.random_models import build
    from support.tiny_models import RECIPES

    for name in args.models.split(","):
        full = FULL_MODELS[name]
        with torch.inference_mode():
            built = build(RECIPES.get(name, RECIPES["unet"]) if args.tiny else full.recipe, full.dtype)
            print(full.description, *measure(built, full.cfg, args), sep="\n  ", flush=True)


def measure(built: Any, cfg: float, args: argparse.Namespace) -> list[str]:
    from attention_pack.attention_backends.timer import synchronize
    from attention_pack.nodes.patching import clock
    from attention_pack.nodes.patching.patch import patch_model
    from attention_pack.nodes.patching.selection import Selection
    from attention_pack.nodes.patching.swaps import swapped
    from support.random_models import sample

    reports: list[dict[str, Any]] = []

    def seconds(with_receipt: bool = True, first_step: int = 0) -> float:
        selection = Selection(args.backend, start_step=first_step)
        model = patch_model(built.model, selection, node_id="1" if with_receipt else None, on_report=reports.append)
        begun = time.perf_counter()
        sample(built, model, steps=args.steps, cfg=cfg)
        synchronize(model.load_device)
        return time.perf_counter() - begun

    seconds(with_receipt=False)
    turns = [(seconds(with_receipt=False), seconds()) for _ in range(args.rounds)]
    cost = statistics.median(shown / plain for plain, shown in turns) - 1
    with swapped([(clock, "LARGE_QUERY", 0)]):
        seconds()
        seconds(first_step=args.steps - 1)
        seconds(first_step=args.steps - 1)
    usual, every_call, _, on_comfyui = (report["receipt"] for report in reports[-4:])
    return [
        usual["text"],
        f"With every call timed: {every_call['attention_seconds']:.3f} s.",
        f"With all steps but one on ComfyUI's attention: {on_comfyui['attention_seconds']:.3f} s.",
        f"The receipt's cost: {cost:+.1%} in the median of {', '.join(f'{b / a - 1:+.1%}' for a, b in turns)}.",
    ]


if __name__ == "__main__":
    main()
