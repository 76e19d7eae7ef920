"""Nodes that the sandbox's server loads beside the pack."""

from pathlib import Path
from typing import Any

import torch

import comfy.sd
from comfy_api.latest import io

from .comfy_server import TINY_CHECKPOINT
from .faults import FAULTS, misbehaving
from .own_sampler import denoise
from .tiny_encoders import flux_vae, text_encoder
from .tiny_models import RECIPES, tiny


class TinyModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="TinyModel",
            inputs=[io.Combo.Input("kind", options=list(RECIPES))],
            outputs=[
                io.Model.Output(),
                io.Conditioning.Output("positive"),
                io.Conditioning.Output("negative"),
                io.Latent.Output(),
                io.Vae.Output(),
            ],
        )

    @classmethod
    def execute(cls, kind: str) -> io.NodeOutput:
        built = tiny(kind)
        return io.NodeOutput(built.model, built.positive, built.negative, built.latent, built.vae)


class TinyEncoders(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(node_id="TinyEncoders", outputs=[io.Clip.Output(), io.Vae.Output()])

    @classmethod
    def execute(cls) -> io.NodeOutput:
        return io.NodeOutput(text_encoder("clip"), flux_vae())


class Misbehave(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="Misbehave",
            inputs=[
                io.Model.Input("model"),
                io.String.Input("backend"),
                io.Combo.Input("fault", options=list(FAULTS)),
                io.Int.Input("from_step", optional=True),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, backend: str, fault: str, from_step: int = 0) -> io.NodeOutput:
        return io.NodeOutput(misbehaving(model, backend, fault, from_step))


class OwnSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.Custom("WRAPPED_MODEL").Input("model"), io.Boolean.Input("sage")]
        return io.Schema(node_id="OwnSampler", inputs=inputs, outputs=[io.Latent.Output()])

    @classmethod
    def execute(cls, model: torch.Tensor, sage: bool) -> io.NodeOutput:
        if sage:
            from sageattention import sageattn

            model = sageattn(model, model, model)
        return io.NodeOutput({"samples": denoise(model)})


class OwnLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(node_id="OwnLoader", outputs=[io.Custom("WRAPPED_MODEL").Output()])

    @classmethod
    def execute(cls) -> io.NodeOutput:
        return io.NodeOutput(torch.randn(1, 2, 24, 64, generator=torch.Generator().manual_seed(0)).half())


class ShowLatent(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(node_id="ShowLatent", inputs=[io.Latent.Input("samples")], is_output_node=True)

    @classmethod
    def execute(cls, samples: dict) -> io.NodeOutput:
        return io.NodeOutput(ui={"latent": samples["samples"].flatten().tolist()})


def _load_checkpoint(path: str, *args: Any, load: Any = comfy.sd.load_checkpoint_guess_config, **kwargs: Any) -> Any:
    if Path(path).name != TINY_CHECKPOINT:
        return load(path, *args, **kwargs)
    return tiny("unet").model, text_encoder("clip"), flux_vae(), None


comfy.sd.load_checkpoint_guess_config = _load_checkpoint
NODE_CLASS_MAPPINGS = {
    node.__name__: node for node in (TinyModel, TinyEncoders, Misbehave, OwnSampler, OwnLoader, ShowLatent)
}
