"""Makes the figures of docs/performance.md, on a GPU. Run it with ComfyUI's Python and COMFYUI_PATH.

The test bed's weights come from test_bed/train.py. Comfy Kitchen's Sol and Spark are measured where they run.
"""

# ruff: noqa: E402 (the pack has to be loaded before it can be imported)

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from environment import load_pack

load_pack()

import torch

import sandbox.comfyui  # noqa: F401
from attention_pack.attention_backends import attention
from attention_pack.attention_backends.adapters.sparse_triton import dense_name
from attention_pack.attention_backends.call import Call
from attention_pack.attention_backends.dispatch import attend
from attention_pack.attention_backends.names import DEFAULT_MAX_ERROR
from attention_pack.attention_backends.plan import Request
from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.attention_backends.state import sparse_memory
from attention_pack.kernels.sparse import forward as kernels
from attention_pack.nodes.patching.forward_pass.selection import Selection
from attention_pack.nodes.patching.forward_pass.sparse.latent_tiles import LatentTiles
from attention_pack.nodes.patching.forward_pass.sparse.sparsity import LONGEST_PERIOD
from attention_pack.nodes.patching.models.patch import observe, patch_model
from attention_pack.tools.harness import lineup, sparse_peers
from sandbox.full_models import FULL_MODELS
from sandbox.random_models import build, sample
from support.true_errors import TrueErrors, in_tiles, in_windows

import comfy.model_management

from test_bed import model as test_bed  # isort: skip

DEVICE = torch.device("cuda", 0)
CAREFUL = "sparse_triton@0.1"
OURS = ("sage_triton", "sparse_triton", CAREFUL, "sparse_triton@10%")
DENSE = (
    "fa2_triton",
    "sage_triton_int8",
    "sage_triton_fp8",
    "comfy_kitchen",
    "sageattention",
)
SHAPES = {"480p": (test_bed.WAN_480P, 12), "720p": ((21, 90, 160), 40)}  # the latent, and Wan's heads
STEPS, DENSE_STEPS, SEEDS, CAPTURED_STEPS = 20, 4, (0, 1), (4, 10, 17)
LONG_CLIP, WIDE_CLIP = (41, 60, 104), (21, 60, 208)  # Their windows and tiles are of 480p's size.
Runs = dict[str, tuple[Any, dict[str, Any]]]  # by name: the model, and how it is sampled
MISTAKEN = "moving tiles, mistaken for each other"
WAN_14B = {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 40, "text_dim": 4096}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, help="the test bed's: gives quality, time per call, errors and memory")
    parser.add_argument("--budget", action="store_true", help="of the test bed, only how max_error holds in a run")
    parser.add_argument("--speed", action="store_true", help="of the test bed, only quality, time per call and memory")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="the test bed's clips")
    parser.add_argument("--vision-model", help="a model such as facebook/dinov2-small: gives its errors")
    parser.add_argument("--wan", nargs="+", default=[], choices=["1.3B", "14B"], help="gives the time per step")
    args = parser.parse_args()
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    with torch.inference_mode():
        if args.weights:
            model = test_bed.load(args.weights)
            if args.budget or not args.speed:
                print_true_errors(budget_runs(model))
                print_cost_of_measuring(model)
            if args.speed or not args.budget:
                on_test_bed(model, args.shapes)
        if args.vision_model:
            print_errors(args.vision_model, vision_calls(args.vision_model))
    for size in args.wan:
        print_steps(size)


def peers() -> list[str]:
    return [name for name in lineup.SPARSE_PEERS if name not in sparse_peers.unavailable(DEVICE)]


def selected(model: Any, name: str, reports: list[dict[str, Any]], **options: Any) -> Any:
    if name not in lineup.SPARSE_PEERS:
        return patch_model(model, Selection(**lineup.entrant(name)._asdict(), **options), on_report=reports.append)

    def on_peer(observed: Any, proceed: Callable[[], torch.Tensor]) -> torch.Tensor:
        is_dense = observed.step < options.get("dense_steps", DENSE_STEPS)
        return proceed() if is_dense or sparse_peers.refusals(observed.call) else sparse_peers.run(name, observed.call)

    return observe(model, on_peer)


def budget_runs(model: Any) -> Runs:
    width = test_bed.WAN_480P[2]
    # Each run takes as many shifts as it has steps, so the sparse run and the exact one get the same.
    swaps, moves = (itertools.cycle(range(0, STEPS * shift, shift)) for shift in (width, 37))
    return {
        "euler": (model, {}),
        "euler, 4 steps": (model, {"steps": 4}),
        **{name: (model, {"sampler": name}) for name in ("euler_ancestral", "dpmpp_2m_sde_gpu", "uni_pc")},
        "lcm, 8 steps": (model, {"sampler": "lcm", "steps": 8}),
        "standard_uniform windows": (in_windows(model, "standard_uniform", 21, 7), {"size": LONG_CLIP}),
        "tiles that trade places": (in_tiles(model, width, swaps), {"size": WIDE_CLIP}),
        "moving tiles": (in_tiles(model, width, moves), {"size": WIDE_CLIP}),
        MISTAKEN: (in_tiles(model, width, moves), {"size": WIDE_CLIP}),
    }


def print_true_errors(runs: Runs) -> None:
    """Of every sparse call and head, against exact attention on the same inputs."""
    print("run, heads, within 1.25x, worst, the node's mean and worst over the true ones, density, PSNR")
    for name, (base, options) in runs.items():
        reports: list[dict[str, Any]] = []
        truth = TrueErrors(selected(base, "sparse_triton", reports))
        with (
            mock.patch.object(LatentTiles, "number_of", return_value=0)
            if name == MISTAKEN
            else contextlib.nullcontext()
        ):
            clip = test_bed.sample(truth.model, **options)
        errors, told = truth.all(), reports[0]["sparse"]
        print(
            name,
            len(errors),
            f"{(errors <= 1.25 * DEFAULT_MAX_ERROR).float().mean():.1%}",
            f"{errors.max() / DEFAULT_MAX_ERROR:.2f}x",
            f"{told['mean_error'] / errors.mean():.2f} and {told['worst_error'] / errors.max():.2f}",
            f"{told['density']:.1%}",
            f"{test_bed.psnr(clip, test_bed.sample(selected(base, 'sdpa_cudnn', []), **options)):.1f}",
            sep=", ",
            flush=True,
        )


def without_measuring() -> contextlib.AbstractContextManager[Any]:
    """A call takes its sample only to calibrate, and its first attempt stands."""
    take_sample, calibrate = kernels.take_sample, kernels.calibrate

    def attend_once(_: Any, attempt: Any, kept: torch.Tensor, rated: Any, *others: Any) -> None:
        attempt(rated, kept)
        others[-1].kept.view(-1).narrow(0, others[-1].first, len(kept)).copy_(kept)

    return mock.patch.multiple(
        kernels,
        take_sample=lambda *arguments: arguments,
        calibrate=lambda rated, kept, put_off, *others: calibrate(rated, kept, take_sample(*put_off), *others),
        attend_within=attend_once,
    )


def print_cost_of_measuring(model: Any) -> None:
    """Whole Euler runs, by the wall clock and in turns. Python bounds them, so the fastest is the least disturbed."""
    patched = selected(model, "sparse_triton", [])
    seconds: dict[Any, list[float]] = {contextlib.nullcontext: [], without_measuring: []}
    for _ in range(7):
        for context, times in seconds.items():
            with context():
                begun = time.perf_counter()
                test_bed.sample(patched)
                times.append(time.perf_counter() - begun)
    measured, unmeasured = map(min, seconds.values())
    print(*(" ".join(f"{each:.3f}" for each in times) for times in seconds.values()), sep="\n")
    print(f"A run takes {measured:.3f} s, and {unmeasured:.3f} s without measuring: {measured / unmeasured - 1:+.1%}")


def on_test_bed(model: Any, shapes: Sequence[str]) -> None:
    exact, calls = selected(model, "sdpa_cudnn", []), {}
    for shape in shapes:
        size, heads = SHAPES[shape]
        calls[shape] = captured(exact, size)
        clips = {seed: test_bed.sample(exact, size, STEPS, seed) for seed in SEEDS[: 2 if shape == "480p" else 1]}
        stacked = stack(calls[shape], heads)
        print(f"\n{shape}: name, PSNR, ms a call in a run, ms a call alone, peak memory in Q")
        dense = [name for name in DENSE if shape == "480p" and not BACKENDS[name].why_unavailable(DEVICE)]
        for name in (*dense, *OURS, *peers()):
            reports: list[dict[str, Any]] = []
            patched = selected(model, name, reports)
            psnr = [test_bed.psnr(test_bed.sample(patched, size, STEPS, seed), clip) for seed, clip in clips.items()]
            print(name, f"{statistics.fmean(psnr):.1f}", *call_costs(name, stacked), sep=", ", flush=True)
            print(*(f"    {report['calls']} {report['notes'][1:]} {report.get('sparse')}" for report in reports[:1]))
    print_errors("the test bed", calls[shapes[0]])
    if shape == "720p":
        q, k, v = (torch.cat([tensor[:, :12]] * 4, 2)[:, :, :300_000] for tensor in stacked.tensors)
        print("300,000 tokens:", *call_costs("sparse_triton", Call(q, k, v)))


def captured(model: Any, size: tuple[int, ...]) -> list[Call]:
    calls = []

    def keep(observed: Any, proceed: Callable[[], torch.Tensor]) -> torch.Tensor:
        if observed.step in CAPTURED_STEPS and observed.call.query.shape == observed.call.key.shape:
            calls.append(Call(*(tensor.clone() for tensor in observed.call.tensors)))
        return proceed()

    test_bed.sample(observe(model, keep), size, STEPS)
    return calls


def stack(calls: Sequence[Call], heads: int) -> Call:
    """Heads spread evenly over all layers and steps, in ComfyUI's layout."""
    every = [[tensor[:, head] for tensor in call.tensors] for call in calls for head in range(call.query.shape[1])]
    chosen = [every[number * len(every) // heads] for number in range(heads)]
    q, k, v = (torch.stack(tensors, 2).transpose(1, 2) for tensors in zip(*chosen, strict=True))
    return Call(q, k, v)


def call_costs(name: str, call: Call) -> list[str]:
    in_a_run: Callable[[], object]
    if name in lineup.SPARSE_PEERS:
        alone = in_a_run = functools.partial(sparse_peers.run, name, call)
    else:
        settings = lineup.entrant(name)._asdict()
        alone = in_a_run = functools.partial(attention, *call.tensors, strict=True, **settings)
        if settings["backend"] == "sparse_triton":
            memory, steps = sparse_memory.Memory(), iter(range(10**6))
            in_a_run = functools.partial(remembering, Request(**settings, strict=True), call, memory, steps)
    alone()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    alone()
    peak = (torch.cuda.max_memory_allocated() - before) / call.query.nbytes
    return [f"{milliseconds(in_a_run):.2f}", f"{milliseconds(alone):.2f}", f"{peak:.2f}"]


def remembering(request: Request, call: Call, memory: sparse_memory.Memory, steps: Any) -> None:
    step = next(steps)
    place = sparse_memory.CallSite(call, memory=memory, steps=range(step, step + LONGEST_PERIOD))
    with sparse_memory.standing_at(place):
        attend(request, call)
    memory.adopt(place.lessons)


def milliseconds(run: Callable[[], object]) -> float:
    """Per call, by the wall clock, over whole periods of one grouping. Short calls take the median of five."""
    rounds: list[float] = []
    while len(rounds) < 5 and sum(rounds) < 50:
        torch.cuda.synchronize()
        begun = time.perf_counter()
        for _ in range(LONGEST_PERIOD):
            run()
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - begun) * 1000 / LONGEST_PERIOD)
    return statistics.median_low(rounds)


def vision_calls(name: str) -> list[Call]:
    """On a photograph at 1792², which is 16,385 tokens."""
    import skimage.data
    import transformers

    calls = []

    def keep(_: Any, *tensors: Any, **__: Any) -> tuple[torch.Tensor, None]:
        calls.append(Call(*tensors[:3]))
        return attention(*tensors[:3], backend="sdpa").transpose(1, 2), None

    transformers.AttentionInterface.register("keep", keep)
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="keep").to(DEVICE, torch.float16)
    photograph = torch.tensor(skimage.data.astronaut()).permute(2, 0, 1)[None].to(DEVICE) / 255
    model(torch.nn.functional.interpolate((photograph - 0.45) / 0.23, size=1792, mode="bicubic").half())
    return calls


def print_errors(name: str, calls: Sequence[Call]) -> None:
    for max_error in (0.17, 0.1, 0.04):
        backend = BACKENDS["sparse_triton"].with_settings(max_error, None)
        ratios = []
        for call in calls:
            exact = attention(*call.tensors, backend="sdpa").float()
            error = backend.run(call, backend.tiles(call)[0], None) - exact
            ratios += (error.norm(dim=(2, 3)) / exact.norm(dim=(2, 3)) / max_error).flatten().tolist()
        within = sum(ratio <= 1.25 for ratio in ratios)
        print(f"{name}, max_error {max_error}: {within} of {len(ratios)} heads within 1.25x, worst {max(ratios):.2f}x")


def print_steps(size: str) -> None:
    """With random weights, so at a fixed density. Sparse rows average one grouping and the steps that reuse it."""
    recipe = FULL_MODELS["wan"].recipe
    if size == "14B":
        recipe = replace(recipe, config=WAN_14B, latent=(1, 16, *SHAPES["720p"][0]))
    built = build(recipe, torch.bfloat16)
    for name in ("default", dense_name(DEVICE), "sparse_triton@10%", *peers()[:1]):
        reports: list[dict[str, Any]] = []
        model = built.model if name == "default" else selected(built.model, name, reports, dense_steps=0)
        if size == "1.3B":
            sample(built, model, steps=2, cfg=1.0)
        ticks: list[float] = []

        timed_steps = LONGEST_PERIOD if "@" in name or size == "1.3B" else 1

        def tick(step: int, *_: Any, ticks: list[float] = ticks, last: int = timed_steps) -> None:
            torch.cuda.synchronize()
            ticks.append(time.perf_counter())
            if step == last:  # A shorter schedule would group more often.
                raise comfy.model_management.InterruptProcessingException

        with contextlib.suppress(comfy.model_management.InterruptProcessingException):
            sample(built, model, steps=STEPS, cfg=1.0, callback=tick)
        counts = [report["calls"] for report in reports[-1:]]
        print(f"Wan {size}, {name}: {(ticks[-1] - ticks[0]) / (len(ticks) - 1) * 1000:.0f} ms a step", *counts)
    comfy.model_management.unload_all_models()
    gc.collect()


if __name__ == "__main__":
    main()
