"""A UNet, a Flux and a Wan small enough for Triton's interpreter, with a stand-in for a VAE."""

import atexit
import functools
import gc
from dataclasses import dataclass, replace

import torch

import comfy.controlnet
import comfy.ops
from comfy.cldm.cldm import ControlNet

from .random_models import RandomModel, Recipe, build, fill_randomly, flux_config, sample, unet_config

__all__ = ["CALLS_PER_EVALUATION", "RECIPES", "controlled_unet", "sample", "tiny"]

# Every head is 64 wide, which all backends take.
RECIPES = {
    "unet": Recipe(
        "SD15",
        unet_config(
            model_channels=32,
            channel_mult=[1, 4],
            num_res_blocks=[1, 1],
            transformer_depth=[0, 1],
            transformer_depth_middle=1,
            transformer_depth_output=[0, 0, 0, 0],
            num_heads=2,
            context_dim=32,
        ),
        latent=(1, 4, 12, 12),
        text=(7, 32),
    ),
    "flux": Recipe(
        "FluxSchnell",
        flux_config(
            hidden_size=128,
            num_heads=2,
            axes_dim=[8, 28, 28],
            mlp_ratio=1.0,
            depth=1,
            depth_single_blocks=1,
            context_in_dim=32,
            vec_in_dim=16,
        ),
        latent=(1, 16, 12, 12),
        text=(7, 32),
        pooled=16,
    ),
    "wan": Recipe(
        "WAN21_T2V",
        {"dim": 128, "ffn_dim": 128, "num_heads": 2, "num_layers": 1, "text_dim": 32},
        latent=(1, 16, 2, 8, 8),
        text=(7, 32),
    ),
}
CALLS_PER_EVALUATION = {"unet": 4, "flux": 2, "wan": 2}


class TinyVae:
    """Shows a latent's first three channels, eight times as large. Video comes out as B, T, H, W, 3."""

    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        colours = latent[:, :3].float()
        colours = torch.sigmoid(colours / colours.std().clamp_min(1e-6))
        return colours.repeat_interleave(8, -1).repeat_interleave(8, -2).movedim(1, -1)


@dataclass
class TinyModel(RandomModel):
    vae: TinyVae


@functools.cache
def tiny(kind: str, dtype: torch.dtype = torch.float16) -> TinyModel:
    """Shared between callers: patch clones only."""
    return TinyModel(**vars(build(RECIPES[kind], dtype)), vae=TinyVae())


@atexit.register
def _free_models() -> None:
    """A ModelPatcher that lives until the modules are gone prints an error."""
    tiny.cache_clear()
    gc.collect()


def controlled_unet() -> TinyModel:
    """The tiny UNet, with a ControlNet of its own size on both conditionings."""
    built = tiny("unet")
    device, config = built.model.load_device, dict(built.model.model.model_config.unet_config)
    network = ControlNet(**config, hint_channels=3, device=device, operations=comfy.ops.disable_weight_init)
    control = comfy.controlnet.ControlNet(fill_randomly(network, device, seed=3), load_device=device)
    control.set_cond_hint(torch.rand(1, 3, 96, 96, generator=torch.Generator().manual_seed(4)))
    positive, negative = ([[text, {"control": control}]] for [[text, _]] in (built.positive, built.negative))
    return replace(built, positive=positive, negative=negative)
