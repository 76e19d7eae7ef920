"""The selector node for Raylight, whose workers are other processes and ignore ComfyUI's override."""

from __future__ import annotations

import dataclasses
import importlib.util
import os
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io

from ..attention_backends.names import BACKEND_NAMES, DEFAULT_MAX_ERROR
from ..system.child import PACKAGE_ROOT
from ..system.errors import UserError
from .patching.forward_pass.selection import Selection
from .schema import CATEGORY
from .selector import sparse_inputs

RayActors = io.Custom("RAY_ACTORS")


def is_installed() -> bool:
    """ComfyUI may load Raylight after us, so its folder counts too."""
    packs = (pack for folder in folder_paths.get_folder_paths("custom_nodes") for pack in Path(folder).glob("*"))
    on_disk = any(pack.suffix != ".disabled" and os.path.isdir(pack / "src" / "raylight") for pack in packs)
    return on_disk or importlib.util.find_spec("raylight") is not None


class AttentionPackRaylightSelector(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AttentionPackRaylightSelector",
            display_name="Attention Selector (Raylight)",
            category=CATEGORY,
            description="Runs the attention of Raylight's workers on the chosen backend.",
            inputs=[
                RayActors.Input("ray_actors", tooltip="From Raylight's model loader."),
                io.Combo.Input(
                    "backend",
                    options=list(BACKEND_NAMES),
                    tooltip="With auto, each kind of GPU gets its fastest. sparse_triton needs ring_degree 1.",
                ),
                *sparse_inputs(),
            ],
            outputs=[RayActors.Output(tooltip="For Raylight's sampler.")],
        )

    @classmethod
    def execute(
        cls,
        ray_actors: dict[str, Any],
        backend: str,
        max_error: float = DEFAULT_MAX_ERROR,
        density: float = 0.0,
        dense_steps: int = -1,
    ) -> io.NodeOutput:
        steps = None if dense_steps < 0 else dense_steps
        patch_workers(
            ray_actors["workers"], Selection(backend, max_error=max_error, density=density or None, dense_steps=steps)
        )
        return io.NodeOutput(ray_actors)


def patch_workers(workers: list[Any], selection: Selection) -> None:
    import ray  # Raylight brings it.

    if importlib.util.find_spec("raylight.distributed_modules.inner_attention") is None:
        raise UserError("This Raylight has no hook for other packs' attention. Update Raylight.")

    # A worker cannot import the name that ComfyUI gave this pack. Ray sends a nested function whole, so this one
    # uses nothing from outside itself.
    def patch(model: Any, entry: str, choice: dict[str, Any]) -> Any:
        import importlib
        import os
        import runpy

        if not os.path.isfile(entry):
            raise FileNotFoundError(f"Each Raylight machine needs Attention Pack at {os.path.dirname(entry)}.")
        runpy.run_path(entry)["load_package"]()
        return importlib.import_module("attention_pack.nodes.patching.models.raylight_worker").patch_model(
            model, **choice
        )

    arguments = patch, str(PACKAGE_ROOT / "__main__.py"), dataclasses.asdict(selection)
    ray.get([worker.model_function_runner.remote(*arguments) for worker in workers])
