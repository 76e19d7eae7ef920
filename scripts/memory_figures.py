"""Measures the memory figures of docs/memory.md on a GPU, each beside ComfyUI's own. Prints a JSON line per figure.

    python scripts/memory_figures.py call|step|decode|graph [ComfyUI's flags, such as --use-quad-cross-attention]

`graph` needs comfy-aimdo 0.5.3 or later.
"""

from __future__ import annotations

import functools
import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from environment import load_pack

MEBIBYTE = 2**20


def show(**figures: Any) -> None:
    print(json.dumps(figures), flush=True)


def measured(work: Callable[[], Any]) -> dict[str, float]:
    """Of the second run, since the first compiles and races."""
    import torch

    from support.memory import peak_bytes

    work()
    torch.cuda.synchronize()
    start = time.perf_counter()
    peak = peak_bytes(work, torch.device("cuda", 0))
    torch.cuda.synchronize()
    return {"peak_mib": round(peak / MEBIBYTE), "ms": round(1e3 * (time.perf_counter() - start), 1)}


def call() -> None:
    """Twenty calls of Wan 1.3B's shape, each making its own inputs."""
    import torch

    from attention_pack.nodes.patching.forward_pass.evaluation import MODEL, Evaluation
    from attention_pack.nodes.patching.forward_pass.selection import Choice, Selection
    from attention_pack.nodes.patching.interception.override import make_override
    from attention_pack.nodes.patching.models.report import Tally

    from comfy.ldm.modules.attention import attention_pytorch

    def inputs() -> list[Any]:
        return [torch.randn(1, 32760, 12 * 128, device="cuda", dtype=torch.bfloat16) for _ in range(3)]

    def container(held: list[Any]) -> Any:
        return SimpleNamespace(peek=lambda: held[0], take=held.pop)

    def twenty(attend: Callable[[], Any], selection: Selection) -> None:
        with Evaluation(selection).as_current():
            calls = lambda: [attend().shape for _ in range(20)]  # noqa: E731
            Tally(Choice(selection)).guarded(MODEL, calls, torch.device("cuda", 0))

    override = make_override(Evaluation())
    ways = {
        "ComfyUI": lambda: attention_pytorch(*inputs(), 12),
        "tensors": lambda: override(attention_pytorch, *inputs(), 12),
        "containers": lambda: override.container_function(*[container([each]) for each in inputs()], 12),  # type: ignore[attr-defined]
    }
    for backend in ("sdpa", "fa2_triton", "sage_triton", "sage_triton_fp8"):
        for way, attend in ways.items():
            if way != "ComfyUI" or backend == "sdpa":
                figures = measured(functools.partial(twenty, attend, Selection(backend, strict=True)))
                show(backend=backend, way=way, times_q=round(figures["peak_mib"] / 96, 2), **figures)


def step() -> None:
    import torch

    from attention_pack.nodes.patching.forward_pass.selection import Selection
    from attention_pack.nodes.patching.models.patch import patch_model
    from sandbox.full_models import FULL_MODELS
    from sandbox.random_models import build, sample

    built = build(FULL_MODELS["wan"].recipe, torch.bfloat16)
    for backend in (None, "auto", "fa2_triton", "sage_triton"):
        model = patch_model(built.model, Selection(backend)) if backend else built.model
        show(backend=backend, **measured(functools.partial(sample, built, model, steps=1, cfg=1.0)))


def decode() -> None:
    import torch

    from attention_pack.nodes.patching.forward_pass.selection import Choice, Selection
    from attention_pack.nodes.patching.models.encoders import patch_vae
    from sandbox.random_models import fill_randomly
    from sandbox.tiny_encoders import FLUX_VAE

    import comfy.sd

    full_size = {**FLUX_VAE, "ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2}
    vae = comfy.sd.VAE(sd={}, config={"params": {"ddconfig": full_size, "embed_dim": 4}}, dtype=torch.bfloat16)
    fill_randomly(vae.first_stage_model, "cpu")
    latent, reports = torch.randn(1, 4, 256, 256), list[Any]()
    for backend in (None, "auto"):
        chosen = patch_vae(vae, Choice(Selection(backend), on_report=reports.append)) if backend else vae
        show(backend=backend, **measured(functools.partial(chosen.decode, latent)), ran=reports[-1:])


def graph() -> None:
    """Four of Wan's blocks, recorded as ComfyUI records H3: the graph opens outside the wrappers, a scope per block."""
    import torch

    from attention_pack.attention_backends import status
    from attention_pack.kernels.configs.tile import Tile
    from sandbox.faults import misbehaving
    from sandbox.full_models import FULL_MODELS
    from sandbox.prompts import relative_error
    from sandbox.random_models import build, sample
    from support.selecting import Selected

    recipe = FULL_MODELS["wan"].recipe
    built = build(replace(recipe, config={**recipe.config, "num_layers": 4}), torch.bfloat16)
    options = {"steps": 4, "cfg": 1.0}
    expected = sample(built, **options)
    network, recorder = built.model.model.diffusion_model, importlib.import_module("comfy_aimdo.malloc_graph")
    forward, state = network.forward, SimpleNamespace(graph=None, breaks=0)

    def recorded(x: Any, *args: Any, **kwargs: Any) -> Any:
        out = torch.empty_like(x)
        if state.graph:
            state.graph.push()
        else:
            state.graph = recorder.record(torch.cuda.current_stream())
        out.copy_(forward(x, *args, **kwargs))
        state.breaks += state.graph.pop()
        return out

    def block(inputs: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
        state.graph.push("block")
        inputs["img"].copy_(extra["original_block"](inputs)["img"])
        state.breaks += state.graph.pop()
        return {"img": inputs["img"]}

    vars(network)["forward"] = recorded
    for index in range(4):
        built.model.set_model_patch_replace(block, "dit", "double_block", index)
    cases = {
        "ComfyUI": built.model,
        "auto": Selected(built.model, "auto").model,
        "sage_triton": Selected(built.model, "sage_triton").model,
        "a tile that is too large": Selected(built.model, "fa2_triton", tile=Tile(64, 256, 4, 8)).model,
        "NaN on step 2": Selected(misbehaving(built.model, "fa2_triton", "nan", from_step=2), "fa2_triton").model,
    }
    for name, model in cases.items():
        status.restore(torch.device("cuda", 0))
        state.graph, state.breaks = None, 0
        error = relative_error(sample(built, model, **options), expected)
        recorded_mib = state.graph.peak_used // MEBIBYTE
        show(case=name, breaks=state.breaks, rogues=state.graph.rogue_count, recorded_mib=recorded_mib, error=error)


def main() -> None:
    figure = {each.__name__: each for each in (call, step, decode, graph)}[sys.argv.pop(1)]
    sys.path.append(str(importlib.import_module("sandbox.locations").comfyui_path()))
    importlib.import_module("comfy.options").enable_args_parsing()
    if figure is graph:  # in the order of ComfyUI's main.py
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
        aimdo = importlib.import_module("comfy_aimdo.control")
        aimdo.init()
    importlib.import_module("comfy.model_management")
    if figure is graph and not aimdo.init_devices([0]):
        sys.exit("comfy-aimdo does not start on this GPU.")
    load_pack()
    with importlib.import_module("torch").inference_mode():
        figure()


if __name__ == "__main__":
    main()
