"""Workflows in ComfyUI's API form, around the small models of `server_nodes`."""

from typing import Any

import torch


def sampling_prompt(
    kind: str, selector: dict | None = None, *, fault: dict | None = None, steps: int = 2, seed: int = 0
) -> dict[str, Any]:
    """model → selector → KSampler. `selector` and `fault` are the inputs of those nodes; None leaves a node out."""
    prompt = {"model": {"class_type": "TinyModel", "inputs": {"kind": kind}}}
    last = "model"
    for name, class_type, inputs in (("fault", "Misbehave", fault), ("selector", "AttentionPackSelector", selector)):
        if inputs is not None:
            prompt[name] = {"class_type": class_type, "inputs": {"model": [last, 0], **inputs}}
            last = name
    sampler = {"seed": seed, "steps": steps, "cfg": 2.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    links = {"model": [last, 0], "positive": ["model", 1], "negative": ["model", 2], "latent_image": ["model", 3]}
    prompt["sampler"] = {"class_type": "KSampler", "inputs": {**sampler, **links}}
    prompt["show"] = {"class_type": "ShowLatent", "inputs": {"samples": ["sampler", 0]}}
    return prompt


def whole_prompt(selector: dict | None = None, seed: int = 0) -> dict[str, Any]:
    """The same on the UNet, with a real text encoder before it and a real VAE after it."""
    prompt = sampling_prompt("unet", selector, seed=seed)
    prompt["encoders"] = {"class_type": "TinyEncoders", "inputs": {}}
    prompt["text"] = {"class_type": "CLIPTextEncode", "inputs": {"clip": ["encoders", 0], "text": "a fox"}}
    prompt["sampler"]["inputs"] |= {"positive": ["text", 0], "negative": ["text", 0]}
    prompt["decode"] = {"class_type": "VAEDecode", "inputs": {"samples": ["sampler", 0], "vae": ["encoders", 1]}}
    prompt["image"] = {"class_type": "PreviewImage", "inputs": {"images": ["decode", 0]}}
    return prompt


def own_sampler_prompt(sage: bool = False) -> dict[str, Any]:
    """A pack with a loader and a sampler of its own."""
    return {
        "loader": {"class_type": "OwnLoader", "inputs": {}},
        "sampler": {"class_type": "OwnSampler", "inputs": {"model": ["loader", 0], "sage": sage}},
        "show": {"class_type": "ShowLatent", "inputs": {"samples": ["sampler", 0]}},
    }


def latent_of(result: Any) -> torch.Tensor:
    return torch.tensor(result.outputs["show"]["latent"])


def relative_error(latent: torch.Tensor, expected: torch.Tensor) -> float:
    return ((latent.double() - expected.double()).norm() / expected.double().norm()).item()
