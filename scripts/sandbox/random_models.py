"""ComfyUI's own model classes at any size, filled with random weights, so that sampling needs no checkpoint."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

import comfy.model_management
import comfy.model_patcher
import comfy.nested_tensor
import comfy.sample
import comfy.supported_models

# With plain unit gain the scores are nearly flat, and any backend that averages V would look right.
QUERY_KEY_GAIN = 1.5
QUERY_KEY_WEIGHTS = ("to_q.weight", "to_k.weight", "query_norm.", "key_norm.", "norm_q.", "norm_k.")


@dataclass(frozen=True)
class Recipe:
    family: str  # a class in comfy.supported_models
    config: dict
    latent: tuple | list  # a list holds the shapes of video and of sound
    text: tuple  # tokens, channels
    pooled: int = 0
    extras: dict = field(default_factory=dict)  # the shapes of further conditioning


@dataclass
class RandomModel:
    model: comfy.model_patcher.ModelPatcher
    positive: list
    negative: list
    latent: dict


def unet_config(**size: Any) -> dict[str, Any]:
    return {
        "image_size": 32,
        "in_channels": 4,
        "out_channels": 4,
        "use_spatial_transformer": True,
        "use_linear_in_transformer": True,
        "legacy": False,
        **size,
    }


def flux_config(**size: Any) -> dict[str, Any]:
    return {
        "in_channels": 16,
        "out_channels": 16,
        "patch_size": 2,
        "theta": 10_000,
        "qkv_bias": True,
        "guidance_embed": False,
        "txt_ids_dims": [],
        **size,
    }


@contextlib.contextmanager
def empty_is_nan() -> Iterator[None]:
    """Build under this, so that `fill_randomly` can tell which buffers wait for a checkpoint."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def fill_randomly(module: Any, device: torch.device | str, seed: int = 0) -> Any:
    generator = torch.Generator(device).manual_seed(seed)
    for name, weight in module.named_parameters():
        gain = QUERY_KEY_GAIN if any(part in name for part in QUERY_KEY_WEIGHTS) else 1.0
        if weight.ndim > 1:
            drawn = torch.empty_like(weight, device=device)  # Some models keep a layer on the CPU.
            weight.data.copy_(drawn.normal_(0, gain * weight[0].numel() ** -0.5, generator=generator))
        else:
            weight.data.fill_(0 if name.endswith("bias") else gain)
    for buffer in module.buffers():
        if buffer.isnan().any():
            buffer.data.copy_(torch.empty_like(buffer, device=device).uniform_(0, 1, generator=generator))
    return module


def conditioning(recipe: Recipe, seed: int) -> list:
    generator = torch.Generator().manual_seed(seed)
    extras = {"pooled_output": torch.randn(1, recipe.pooled, generator=generator)} if recipe.pooled else {}
    extras |= {name: torch.randn(shape, generator=generator) for name, shape in recipe.extras.items()}
    return [[torch.randn(1, *recipe.text, generator=generator), extras]]


def build(recipe: Recipe, dtype: torch.dtype) -> RandomModel:
    """The weights are made on the sampling device and stay there."""
    device = comfy.model_management.get_torch_device()
    config = getattr(comfy.supported_models, recipe.family)(recipe.config)
    config.unet_config.update(recipe.config)  # The class lays its own head count over ours.
    config.set_inference_dtype(dtype, None)
    with empty_is_nan():
        model = config.get_model({}, device=device)
    fill_randomly(model.diffusion_model, device)
    patcher = comfy.model_patcher.ModelPatcher(model, load_device=device, offload_device=device)
    if isinstance(recipe.latent, list):
        latent = {"samples": comfy.nested_tensor.NestedTensor([torch.zeros(shape) for shape in recipe.latent])}
    else:
        latent = {"samples": torch.zeros(recipe.latent)}
    return RandomModel(patcher, conditioning(recipe, 1), conditioning(recipe, 2), latent)


@torch.inference_mode()
def sample(
    built: RandomModel,
    model: Any = None,
    steps: int = 2,
    sampler: str = "euler",
    cfg: float = 2.0,
    seed: int = 0,
    **options: Any,
) -> torch.Tensor:
    """What KSampler does. `model` is a patched clone of `built.model`."""
    latent = built.latent["samples"]
    noise = comfy.sample.prepare_noise(latent, seed)
    return comfy.sample.sample(
        model or built.model,
        noise,
        steps,
        cfg,
        sampler,
        "simple",
        built.positive,
        built.negative,
        latent,
        disable_pbar=True,
        seed=seed,
        **options,
    )
