"""The selector node."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..attention_backends.names import BACKEND_NAMES, DEFAULT_MAX_ERROR, LEAST_MAX_ERROR, MOST_MAX_ERROR
from ..kernels.configs.tile import CHOICES, Tile
from ..system.errors import UserError
from .patching.forward_pass.selection import LAST_STEP, Selection
from .patching.models.patch import patch_model
from .schema import CATEGORY

SAME_BACKEND = "same"
TILE_TOOLTIPS = {
    "block_m": "BLOCK_M, the queries per program",
    "block_n": "BLOCK_N, the keys per step",
    "warps": "Warps per program",
    "stages": "Software pipeline stages",
    "waves_per_eu": "AMD's occupancy hint",
}


class AttentionPackSelector(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AttentionPackSelector",
            display_name="Attention Selector",
            category=CATEGORY,
            description="Runs this model's attention on the chosen backend, and falls back when that goes wrong.",
            search_aliases=["sage attention", "flash attention", "attention backend"],
            inputs=[
                io.Model.Input("model", tooltip="The model to patch. Other uses of the same model stay as they are."),
                io.Combo.Input(
                    "backend",
                    options=list(BACKEND_NAMES),
                    tooltip="auto picks the fastest full-precision backend for this GPU; "
                    "auto_quantized also lets the INT8 backends compete.",
                ),
                io.Combo.Input(
                    "cross_backend",
                    options=[SAME_BACKEND, *BACKEND_NAMES],
                    optional=True,
                    tooltip="The backend for calls whose queries and keys differ in length, as attention to the "
                    "prompt does. Flux has no such calls.",
                ),
                io.Int.Input(
                    "start_step",
                    default=0,
                    min=0,
                    max=LAST_STEP,
                    optional=True,
                    tooltip="The first sampling step to cover, counted from 0. Earlier steps run as without this node.",
                ),
                io.Int.Input(
                    "end_step",
                    default=LAST_STEP,
                    min=1,
                    max=LAST_STEP,
                    optional=True,
                    tooltip="From this step on, the model runs as without this node.",
                ),
                io.Boolean.Input(
                    "strict",
                    default=False,
                    optional=True,
                    advanced=True,
                    tooltip="Stop with the reason when the backend cannot run, instead of falling back.",
                ),
                *(_tile_input(name) for name in TILE_TOOLTIPS),
                io.Boolean.Input(
                    "keep_caught_call",
                    default=False,
                    optional=True,
                    advanced=True,
                    tooltip="When the guard catches a backend, save that call's inputs in the output folder, "
                    "for a bug report.",
                ),
                *sparse_inputs(),
            ],
            outputs=[io.Model.Output(tooltip="The patched model.")],
            hidden=[io.Hidden.unique_id],
            not_idempotent=True,  # The model reports to this node, so an equal node must not get it from the cache.
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        backend: str,
        cross_backend: str = SAME_BACKEND,
        start_step: int = 0,
        end_step: int = LAST_STEP,
        strict: bool = False,
        keep_caught_call: bool = False,
        max_error: float = DEFAULT_MAX_ERROR,
        density: float = 0.0,
        dense_steps: int = -1,
        **tile: int,
    ) -> io.NodeOutput:
        cross = None if cross_backend == SAME_BACKEND else cross_backend
        sparsity = max_error, density or None, None if dense_steps < 0 else dense_steps
        selection = Selection(
            backend, cross, start_step, end_step, strict, hand_set_tile(**tile), keep_caught_call, *sparsity
        )
        node_id = cls.hidden.unique_id if cls.hidden else None
        return io.NodeOutput(patch_model(model, selection, node_id=node_id))


def hand_set_tile(
    block_m: int = 0, block_n: int = 0, warps: int = 0, stages: int = 0, waves_per_eu: int = 0
) -> Tile | None:
    needed = {"block_m": block_m, "block_n": block_n, "warps": warps, "stages": stages}
    if not any(needed.values()) and not waves_per_eu:
        return None
    if missing := [name for name, value in needed.items() if not value]:
        raise UserError(
            f"A hand-set tile also needs {', '.join(missing)}. To use this GPU's config, set all five tile inputs to 0."
        )
    return Tile(block_m, block_n, warps, stages, waves_per_eu)


def sparse_inputs() -> list[io.Input]:
    return [
        io.Float.Input(
            "max_error",
            default=DEFAULT_MAX_ERROR,
            min=LEAST_MAX_ERROR,
            max=MOST_MAX_ERROR,
            step=0.01,
            optional=True,
            tooltip="For sparse_triton: how far each attention head may be from exact, as measured on your model. "
            "Lower is more faithful and slower; 0.1 is careful.",
        ),
        io.Float.Input(
            "density",
            default=0.0,
            min=0.0,
            max=1.0,
            step=0.01,
            optional=True,
            advanced=True,
            tooltip="For sparse_triton: a fixed share of the attention to compute exactly. At 0, max_error decides.",
        ),
        io.Int.Input(
            "dense_steps",
            default=-1,
            min=-1,
            max=LAST_STEP,
            optional=True,
            advanced=True,
            tooltip="For sparse_triton: how many of the first steps stay dense. "
            "-1 is those in the noisiest fifth of the schedule, also where samplers share it.",
        ),
    ]


def _tile_input(name: str) -> io.Int.Input:
    listed = ", ".join(str(choice) for choice in CHOICES[name])
    return io.Int.Input(
        name,
        default=0,
        min=0,
        max=max(CHOICES[name]),
        optional=True,
        advanced=True,
        tooltip=f"{TILE_TOOLTIPS[name]}, for the bundled kernels: {listed}. "
        "With all five tile inputs at 0, this GPU's config is used.",
    )
