"""Samples full-size SDXL, Flux and Wan through the selector, and gives the time per step beside ComfyUI's default.

The weights are random and made on the GPU, so nothing is downloaded. Run it with ComfyUI's Python and COMFYUI_PATH.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from environment import load_pack

DEFAULT = "default"
BACKENDS = "fa2_triton,sage_triton,sage_triton_int8,sdpa_cudnn,sageattention,comfy_kitchen,auto,auto_quantized"
GUARD_COST_OF = "fa2_triton,sdpa_cudnn"
STEPS = 3  # per turn. The first is not timed: it pays for what came before.
GUARD_STEPS = 6  # The second still feels what a run does once.


@dataclass
class Row:
    name: str
    model: Any = None
    reports: list[dict[str, Any]] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    first_use_seconds: float = 0.0
    latent: Any = None
    guard_seconds: dict[str, list[float]] = field(default_factory=dict)
    failure: str = ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--models", default="sdxl,flux,wan", help="which to sample")
    parser.add_argument("--backends", default=BACKENDS, help="which to select")
    parser.add_argument("--guard-cost-of", default=GUARD_COST_OF, help="backends to time without the guard too")
    parser.add_argument("--guard-rounds", type=int, help="how many pairs of turns that takes (default: by model)")
    parser.add_argument("--batch", type=int, default=1, help="more images keep a fast GPU as busy as a slower one")
    parser.add_argument("--tiny", action="store_true", help="use the tests' small models, to try the script on a CPU")
    parser.add_argument("--warm", action="store_true", help="keep Triton's cache: quicker, but first use looks free")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as cold:
        os.environ["ATTENTION_PACK_HOME"] = cold
        if not args.warm:
            os.environ["TRITON_CACHE_DIR"] = cold
        load_pack()
        import sandbox.comfyui  # noqa: F401
        from attention_pack.nodes.patching.models import restart
        from attention_pack.system.fingerprint import fingerprint

        import comfy.model_management

        restart.FORGETFUL += (__name__,)  # The stamps must not make the guard wait where it would not for KSampler.
        figures: dict[str, Any] = {"machine": fingerprint(comfy.model_management.get_torch_device()), "models": {}}
        for name in args.models.split(","):
            figures["models"][name] = measure_model(name, args)
            if args.json:
                args.json.write_text(json.dumps(figures, indent=1), encoding="utf-8")
            comfy.model_management.unload_all_models()
            gc.collect()
            comfy.model_management.soft_empty_cache()
    return any("failure" in row for model in figures["models"].values() for row in model["rows"].values())


def measure_model(name: str, args: argparse.Namespace) -> dict[str, Any]:
    from attention_pack.nodes.patching.forward_pass.selection import Selection
    from attention_pack.nodes.patching.models.patch import patch_model
    from sandbox.full_models import FULL_MODELS
    from sandbox.random_models import build
    from sandbox.tiny_models import RECIPES

    full = FULL_MODELS[name]
    if args.tiny:
        recipe = RECIPES.get(name, RECIPES["unet"])
        full = full._replace(description=f"a tiny {name}", recipe=recipe, rounds=1, guard_rounds=2)
    full = full._replace(guard_rounds=args.guard_rounds or full.guard_rounds)
    if args.batch > 1:
        recipe = replace(full.recipe, latent=(args.batch, *full.recipe.latent[1:]))
        full = full._replace(description=f"{full.description}, {args.batch} at once", recipe=recipe)
    built = build(full.recipe, full.dtype)
    rows = [Row(DEFAULT, built.model)]
    for backend in args.backends.split(","):
        rows.append(row := Row(backend))
        row.model = patch_model(built.model, Selection(backend), on_report=row.reports.append)

    print(f"\n{full.description}", flush=True)
    for _ in range(full.rounds):
        for row in (row for row in rows if not row.failure):
            with failing_alone(row):
                latent, seconds = timed_sample(built, row.model, full.cfg)
                if row.latent is None:
                    row.latent, row.first_use_seconds = latent, seconds[0]
                row.step_seconds += seconds[1:]
    for row in rows:
        if row.name in args.guard_cost_of.split(",") and row.reports and list(row.reports[0]["calls"]) == [row.name]:
            with failing_alone(row):
                row.guard_seconds = with_and_without_guard(built, row, full)
    summaries = {row.name: summary(row, rows[0]) for row in rows}
    print_table(summaries)
    return {"description": full.description, "rows": summaries}


@contextlib.contextmanager
def failing_alone(row: Row) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        row.failure = repr(error)
        traceback.print_exc()


def timed_sample(built: Any, model: Any, cfg: float, steps: int = STEPS) -> tuple[Any, list[float]]:
    """The latent, and each step's seconds. On a GPU they are read from events, so that the timing adds no wait."""
    import torch

    from sandbox.random_models import sample

    on_gpu = torch.cuda.is_available()
    stamps: list[Any] = []

    def stamp(*_: Any) -> None:
        stamps.append(torch.cuda.Event(enable_timing=True) if on_gpu else time.perf_counter())
        if on_gpu:
            stamps[-1].record()

    def sampler_starts(executor: Any, *args: Any) -> Any:
        stamp()
        return executor(*args)

    model = model.clone()
    model.add_wrapper("sampler_sample", sampler_starts)
    latent = sample(built, model, steps=steps, cfg=cfg, callback=stamp)
    if on_gpu:
        torch.cuda.synchronize()
    pairs = itertools.pairwise(stamps)
    return latent, [start.elapsed_time(end) / 1e3 if on_gpu else end - start for start, end in pairs]


def with_and_without_guard(built: Any, row: Row, full: Any) -> dict[str, list[float]]:
    """Each step's seconds, from pairs of turns in alternating order, so that both meet the same clock speed."""
    models = {"guarded": row.model, "bare": unguarded(built.model, row.name)}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for pair in range(full.guard_rounds):
        for name in sorted(models, reverse=pair % 2 == 1):
            seconds[name] += timed_sample(built, models[name], full.cfg, GUARD_STEPS)[1][2:]
    return seconds


def unguarded(model: Any, backend: str) -> Any:
    """The same kernels behind a bare override, which only splits the heads as ComfyUI does."""
    from attention_pack.attention_backends.call import Call
    from attention_pack.attention_backends.function import unguarded
    from attention_pack.nodes.patching.forward_pass.calls import HOOK, split_heads

    plans = {}

    def override(_: Any, q: Any, k: Any, v: Any, heads: int, *__: Any, **options: Any) -> Any:
        call = Call(q, k, v) if options.get("skip_reshape") else Call(*split_heads(q, k, v, heads))
        if (q.shape, k.shape) not in plans:
            plans[q.shape, k.shape] = unguarded.prepare(backend, call)
        return plans[q.shape, k.shape].launch(call).transpose(1, 2).flatten(2)

    clone = model.clone()
    clone.model_options["transformer_options"][HOOK] = override
    return clone


def summary(row: Row, default: Row) -> dict[str, Any]:
    from sandbox.prompts import relative_error

    if row.failure or default.failure:
        return {"failure": row.failure or "there is no default to compare with"}
    step = lower_quartile(row.step_seconds)
    figures = {
        "step_seconds": step,
        "speed_up": lower_quartile(default.step_seconds) / step,
        "latent_error": relative_error(row.latent, default.latent),
        # Kernels that an earlier row or model compiled are not compiled again.
        "first_use_extra_seconds": row.first_use_seconds - step,
        "all_step_seconds": row.step_seconds,
    }
    if row.reports:
        figures.update(calls=row.reports[0]["calls"], notes=row.reports[0]["notes"])
    if row.guard_seconds:
        cost, uncertainty = guard_cost(row.guard_seconds["guarded"], row.guard_seconds["bare"])
        figures.update(guard_cost=cost, guard_cost_error=uncertainty, all_guard_seconds=row.guard_seconds)
    return figures


def guard_cost(guarded: list[float], bare: list[float]) -> tuple[float, float]:
    """The median over pairs of neighbouring steps, which cancels the host's drift, and its standard error."""
    costs = [one / other - 1 for one, other in zip(guarded, bare, strict=True)]
    resampler = random.Random(0)
    medians = [statistics.median(resampler.choices(costs, k=len(costs))) for _ in range(1000)]
    return statistics.median(costs), statistics.stdev(medians)


def lower_quartile(seconds: list[float]) -> float:
    """Noise only ever adds time."""
    return statistics.quantiles(seconds, method="inclusive")[0]


def print_table(summaries: dict[str, dict[str, Any]]) -> None:
    print(f"{'':<22}{'ms/step':>9}{'speed-up':>10}{'error':>9}{'first use':>11}{'guard':>15}  calls")
    for name, row in summaries.items():
        if "failure" in row:
            print(f"{name:<22}failed: {row['failure']}")
            continue
        guard = f"{row['guard_cost']:+.1%} ± {row['guard_cost_error']:.1%}" if "guard_cost" in row else ""
        calls = ", ".join(f"{count} {backend}" for backend, count in row.get("calls", {}).items())
        print(
            f"{name:<22}{row['step_seconds'] * 1e3:>9.1f}{row['speed_up']:>9.2f}x{row['latent_error']:>9.4f}"
            f"{row['first_use_extra_seconds']:>+9.1f} s{guard:>15}  {calls}",
            flush=True,
        )


if __name__ == "__main__":
    sys.exit(main())
