"""SDXL, Flux and Wan 1.3B at their real sizes, for `random_models.build`."""

from typing import NamedTuple

import torch

from .random_models import Recipe, flux_config, unet_config


class FullModel(NamedTuple):
    description: str
    recipe: Recipe
    dtype: torch.dtype
    cfg: float  # above 1, a step evaluates a batch of two
    rounds: int  # how often the backends take turns; SDXL is bound by Python, and noisy
    guard_rounds: int  # how often the guard is turned on and off


FULL_MODELS = {
    "sdxl": FullModel(
        "SDXL, 1024×1024, fp16, with CFG",
        Recipe(
            "SDXL",
            unet_config(
                model_channels=320,
                channel_mult=[1, 2, 4],
                num_res_blocks=[2, 2, 2],
                transformer_depth=[0, 0, 2, 2, 10, 10],
                transformer_depth_middle=10,
                transformer_depth_output=[0, 0, 0, 2, 2, 2, 10, 10, 10],
                context_dim=2048,
                adm_in_channels=2816,
                num_classes="sequential",
            ),
            latent=(1, 4, 128, 128),
            text=(77, 2048),
            pooled=1280,
        ),
        torch.float16,
        cfg=2.0,
        rounds=12,
        guard_rounds=6,
    ),
    "flux": FullModel(
        "Flux, 1024×1024, bf16",
        Recipe(
            "FluxSchnell",
            flux_config(
                hidden_size=3072,
                num_heads=24,
                axes_dim=[16, 56, 56],
                mlp_ratio=4.0,
                depth=19,
                depth_single_blocks=38,
                context_in_dim=4096,
                vec_in_dim=768,
            ),
            latent=(1, 16, 128, 128),
            text=(512, 4096),
            pooled=768,
        ),
        torch.bfloat16,
        cfg=1.0,
        rounds=6,
        guard_rounds=30,
    ),
    "wan": FullModel(
        "Wan 1.3B, 832×480, 81 frames, bf16",
        Recipe(
            "WAN21_T2V",
            {"dim": 1536, "ffn_dim": 8960, "num_heads": 12, "num_layers": 30, "text_dim": 4096},
            latent=(1, 16, 21, 60, 104),
            text=(512, 4096),
        ),
        torch.bfloat16,
        cfg=1.0,
        rounds=3,
        guard_rounds=3,
    ),
}
