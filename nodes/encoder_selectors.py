"""The selector nodes for a VAE and for a text encoder."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..attention_backends.names import check_name
from ..system.errors import UserError
from .patching.forward_pass.selection import Choice, Selection
from .patching.models import encoders
from .schema import CATEGORY


class AttentionPackVAESelector(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema("AttentionPackVAESelector", "VAE", io.Vae, "vae")

    @classmethod
    def execute(cls, vae: Any, backend: str, strict: bool = False) -> io.NodeOutput:
        return io.NodeOutput(encoders.patch_vae(_given(vae, "VAE"), _choice(cls, backend, strict)))


class AttentionPackTextEncoderSelector(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema("AttentionPackTextEncoderSelector", "text encoder", io.Clip, "clip")

    @classmethod
    def execute(cls, clip: Any, backend: str, strict: bool = False) -> io.NodeOutput:
        return io.NodeOutput(encoders.patch_text_encoder(_given(clip, "text encoder"), _choice(cls, backend, strict)))


def _schema(node_id: str, part: str, kind: Any, input_name: str) -> io.Schema:
    return io.Schema(
        node_id=node_id,
        display_name=f"Attention Selector ({part})",
        category=CATEGORY,
        description=f"Runs this {part}'s attention on a full-precision backend, in memory that grows only with the "
        "number of tokens.",
        inputs=[
            kind.Input(input_name, tooltip=f"The {part} to patch. Its other uses stay as they are."),
            io.Combo.Input("backend", options=encoders.backend_names(), tooltip="auto picks the fastest on this GPU."),
            io.Boolean.Input(
                "strict",
                default=False,
                optional=True,
                advanced=True,
                tooltip="Stop with the reason when the backend cannot run, instead of falling back.",
            ),
        ],
        outputs=[kind.Output(tooltip=f"The patched {part}.")],
        hidden=[io.Hidden.unique_id],
        not_idempotent=True,  # The output reports to this node, so an equal node must not get it from the cache.
    )


def _given(network: Any, part: str) -> Any:
    if getattr(network, "patcher", None) is None:
        raise UserError(f"No {part} arrived: the checkpoint holds none. Load one with its own loader node.")
    return network


def check_backend(backend: str) -> None:
    check_name(backend)
    if backend not in encoders.backend_names():  # ComfyUI checks a dropdown's value, but not one from a link.
        raise UserError(f"{backend} is not at full precision. Choose one of: {', '.join(encoders.backend_names())}.")


def _choice(node: type[io.ComfyNode], backend: str, strict: bool) -> Choice:
    check_backend(backend)
    return Choice(Selection(backend, strict=strict), node.hidden.unique_id if node.hidden else None)
