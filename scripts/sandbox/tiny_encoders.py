"""ComfyUI's own VAE and CLIP classes around narrow networks with random weights."""

import types
from typing import Any

import torch

import comfy.sd
import comfy.sd1_clip
import comfy.text_encoders.llama
import comfy.text_encoders.t5
from comfy.ldm.wan.vae import WanVAE

from .random_models import fill_randomly

FLUX_VAE = {
    "ch": 32,
    "ch_mult": [1, 1, 1, 2],
    "num_res_blocks": 1,
    "z_channels": 4,
    "double_z": True,
    "in_channels": 3,
    "out_ch": 3,
    "resolution": 256,
    "attn_resolutions": [],
}
T5 = {
    "model_type": "t5",
    "num_layers": 2,
    "num_heads": 2,
    "d_model": 128,
    "d_kv": 64,
    "d_ff": 64,
    "vocab_size": 49408,
    "dense_act_fn": "gelu_pytorch_tanh",
    "is_gated_act": True,
}
QWEN = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 64}
TEXT_MODELS: dict[str, dict[str, Any]] = {
    "clip": {
        "model_options": {"clip_l_model_config": {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2}}
    },
    "t5": {"model_class": comfy.text_encoders.t5.T5, "textmodel_json_config": T5},
    "qwen": {
        "model_class": comfy.text_encoders.llama.Qwen3_4B,
        "textmodel_json_config": {**QWEN, "intermediate_size": 64, "vocab_size": 49408},
        "enable_attention_masks": True,
    },
}


def flux_vae() -> comfy.sd.VAE:
    """The autoencoder of SD and Flux, for the tiny UNet's four channels."""
    engine = {"ddconfig": FLUX_VAE, "embed_dim": 4}
    vae = comfy.sd.VAE(sd={}, config={"params": engine}, dtype=torch.float32)
    vae.first_stage_model.regularization.sample = False
    return _filled(vae)


def wan_vae() -> comfy.sd.VAE:
    network = WanVAE(dim=16, z_dim=16, temperal_downsample=[False, True, True])
    return _filled(comfy.sd.VAE(sd=network.state_dict(), dtype=torch.float32))


def _filled(vae: comfy.sd.VAE) -> comfy.sd.VAE:
    fill_randomly(vae.first_stage_model, "cpu")
    for name, weight in vae.first_stage_model.named_parameters():
        if name.endswith("gamma"):
            weight.data.fill_(1)
    return vae


def text_encoder(kind: str) -> comfy.sd.CLIP:
    """All three read CLIP's tokens. "clip" is as wide as the tiny UNet's conditioning."""

    def network(device: torch.device, dtype: torch.dtype, model_options: dict) -> torch.nn.Module:
        options = {"model_options": model_options, **TEXT_MODELS[kind]}
        return comfy.sd1_clip.SD1ClipModel(device, dtype, clip_model=comfy.sd1_clip.SDClipModel, **options)

    target = types.SimpleNamespace(params={}, clip=network, tokenizer=comfy.sd1_clip.SD1Tokenizer)
    clip = comfy.sd.CLIP(target, model_options={"dtype": torch.float32, "initial_device": torch.device("cpu")})
    fill_randomly(clip.cond_stage_model, "cpu")
    return clip
