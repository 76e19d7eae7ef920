"""The model families that people run, each with one or two narrow layers."""

import torch

from sandbox.random_models import Recipe, build

TEXT = (7, 32)
FLUX_BLOCKS = {
    "hidden_size": 256,
    "num_heads": 2,
    "mlp_ratio": 1.0,
    "depth": 1,
    "depth_single_blocks": 1,
    "context_in_dim": 32,
    "vec_in_dim": None,
    "guidance_embed": False,
}


def _recipe(family, latent, text=TEXT, pooled=0, extras=None, **config):
    return Recipe(family, config, latent, text, pooled, extras or {})


# fmt: off
FAMILIES = {
    "wan": _recipe("WAN21_T2V", (1, 16, 2, 8, 8), dim=256, ffn_dim=128, num_heads=2, num_layers=1, text_dim=32),
    "h3": _recipe(
        "MiniMaxH3", [(1, 24, 2, 8, 8), (1, 32, 2, 8)], image_model="minimax_h3",
        num_layers=1, token_refiner_num_layers=1, num_attention_heads=2,
        hidden_size=128, ffn_hidden_size=128, text_dim=32, time_embed_dim=64, time_embed_hidden_size=64,
    ),
    "qwen": _recipe(
        "QwenImage", (1, 16, 1, 12, 12), image_model="qwen_image",
        num_layers=1, num_attention_heads=2, joint_attention_dim=32,
    ),
    "ltx2": _recipe(
        "LTXAV", [(1, 128, 2, 4, 4), (1, 8, 6, 16)], (7, 64), image_model="ltxav",
        num_layers=1, num_attention_heads=2, cross_attention_dim=256, caption_channels=32,
        audio_num_attention_heads=2, audio_cross_attention_dim=128,
        connector_num_layers=1, connector_num_attention_heads=2, connector_attention_head_dim=16,
        causal_temporal_positioning=True, use_middle_indices_grid=True,
    ),
    "zimage": _recipe(
        "ZImage", (1, 16, 12, 12), image_model="lumina2", z_image_modulation=True,
        n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, dim=256, in_channels=16, cap_feat_dim=32,
        axes_dims=[32, 48, 48], axes_lens=[1536, 512, 512], rope_theta=256.0,
        qk_norm=True, time_scale=1000.0, pad_tokens_multiple=32,
    ),
    "krea2": _recipe(
        "Krea2", (1, 16, 1, 12, 12), (7, 3072), image_model="krea2",
        layers=1, heads=4, kvheads=1, features=512, multiplier=1, txtheads=2, txtkvheads=2, txtdim=256,
    ),
    "flux2": _recipe(
        "Flux2", (1, 128, 6, 6), image_model="flux2", **FLUX_BLOCKS,
        in_channels=128, out_channels=128, patch_size=1, axes_dim=[32] * 4, theta=10_000, txt_ids_dims=[3],
        qkv_bias=False, ops_bias=False, global_modulation=True, mlp_silu_act=True,
        default_ref_method="index", ref_index_scale=10.0,
    ),
    "hunyuan_video15": _recipe(
        "HunyuanVideo15", (1, 32, 2, 4, 4), pooled=8, image_model="hunyuan_video", **FLUX_BLOCKS,
        in_channels=65, out_channels=32, patch_size=[1, 1, 1], axes_dim=[16, 56, 56], theta=256, qkv_bias=True,
        vision_in_dim=1152, use_cond_type_embedding=True, byt5=False, meanflow=False, meanflow_sum=True,
    ),
    "sd35": _recipe(
        "SD3", (1, 16, 12, 12), pooled=16,
        depth=2, x_block_self_attn_layers=[0], qk_norm="rms", in_channels=16, adm_in_channels=16,
        patch_size=2, num_patches=256, pos_embed_max_size=16, input_size=None,
        context_embedder_config={"target": "torch.nn.Linear", "params": {"in_features": 32, "out_features": 128}},
    ),
    "ace15": _recipe(
        "ACEStep15", (1, 64, 50), extras={"conditioning_lyrics": (1, 9, 32)}, audio_model="ace1.5",
        num_dit_layers=2, num_lyric_layers=1, num_timbre_layers=1, num_tokenizer_layers=1,
        num_heads=2, num_kv_heads=1, hidden_size=256, intermediate_size=128, sliding_window=8,
        encoder_num_heads=2, encoder_hidden_size=256, encoder_intermediate_size=128, text_hidden_dim=32, fsq_dim=256,
    ),
    "seedvr2": _recipe(
        "SeedVR2", (1, 16, 1, 8, 8), (7, 5120), extras={"condition": (1, 17, 1, 8, 8)}, image_model="seedvr2",
        num_layers=2, mm_layers=1, heads=2, vid_dim=256, mlp_type="swiglu", norm_eps=1e-5,
    ),
    "ernie": _recipe(
        "ErnieImage", (1, 128, 6, 6), image_model="ernie",
        num_layers=1, num_attention_heads=2, hidden_size=256, ffn_hidden_size=128, text_in_dim=32,
    ),
}
# fmt: on


def family(name, dtype=torch.float32):
    return build(FAMILIES[name], dtype)


def flat(latent):
    return torch.cat([part.flatten() for part in latent.unbind()]) if latent.is_nested else latent
