"""The selectors for VAEs and text encoders, on ComfyUI's own classes."""

import gc

import pytest
import torch

from attention_pack.attention_backends.adapters.bases import torch_sdpa
from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.nodes.encoder_selectors import AttentionPackTextEncoderSelector, AttentionPackVAESelector
from attention_pack.nodes.patching.forward_pass.selection import Choice, Selection
from attention_pack.nodes.patching.models import encoders
from attention_pack.system.errors import UserError
from sandbox.faults import FAULTS
from sandbox.prompts import relative_error
from sandbox.tiny_encoders import TEXT_MODELS, flux_vae, text_encoder, wan_vae
from sandbox.tiny_models import controlled_unet
from support.census import Census
from support.memory import peak_bytes
from support.selecting import Selected

import comfy.sd

CLOSE = 1e-3  # A GPU's convolutions run in TF32.
VAES = {"flux": (flux_vae, (1, 4, 6, 6), (1, 48, 48, 3)), "wan": (wan_vae, (1, 16, 2, 4, 4), (5, 32, 32, 3))}


@pytest.fixture(autouse=True)
def as_comfyui_runs_nodes():
    with torch.inference_mode():
        yield


def choice(backend, **options):
    reports = []
    return Choice(Selection(backend, **options), on_report=reports.append), reports


def noise(shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def encode(clip):
    return clip.encode_from_tokens_scheduled(clip.tokenize("a fox in the snow"))[0][0]


@pytest.mark.parametrize("kind", VAES)
def test_a_vae_leaves_no_attention_outside_and_matches_its_unpatched_results(kind):
    make, latent, pixels = VAES[kind]
    vae, (chosen, reports) = make(), choice("sdpa_math", strict=True)
    patched = encoders.patch_vae(vae, chosen)
    for method, shape in (("decode", latent), ("decode_tiled", latent), ("encode", pixels)):
        with Census() as census:
            out = getattr(patched, method)(noise(shape))
        with Census() as unpatched:
            expected = getattr(vae, method)(noise(shape))
        assert census.outside == []
        assert reports.pop()["calls"] == {"sdpa_math": len(unpatched.outside)}
        assert not reports
        assert relative_error(out, expected) < CLOSE


@pytest.mark.parametrize("kind", TEXT_MODELS)
def test_a_text_encoder_and_its_clones_leave_no_attention_outside_and_match(kind):
    clip, (chosen, reports) = text_encoder(kind), choice("sdpa_math", strict=True)
    patched = encoders.patch_text_encoder(clip, chosen).clone()
    with Census() as census:
        out = encode(patched)
    assert relative_error(out, encode(clip)) < CLOSE
    assert ([report["calls"] for report in reports], census.outside) == ([{"sdpa_math": 2}], [])


@pytest.mark.parametrize("fault", ["nan", "zeros"])
@pytest.mark.parametrize("part", ["VAE", "text encoder"])
def test_the_guard_repeats_a_pass_that_went_wrong(part, fault, monkeypatch):
    chosen, reports = choice("sdpa")
    if part == "VAE":
        plain, patch, run = flux_vae(), encoders.patch_vae, lambda vae: vae.decode(noise((1, 4, 6, 6)))
    else:
        plain, patch, run = text_encoder("clip"), encoders.patch_text_encoder, encode
    patched, healthy = patch(plain, chosen), BACKENDS["sdpa"].run
    run(patched)
    monkeypatch.setattr(BACKENDS["sdpa"], "run", lambda *args: FAULTS[fault](healthy(*args)))
    assert relative_error(run(patched), run(plain)) < CLOSE
    assert "sdpa" not in reports[1]["calls"]
    assert reports[1]["notes"][0].startswith("sdpa")


@pytest.mark.parametrize("backend", ["auto", "sdpa_math"])
def test_a_vaes_attention_never_holds_all_its_scores(backend, monkeypatch, device):
    monkeypatch.setattr(torch_sdpa, "MAX_SCORES", 1 << 18)
    vae, side = flux_vae(), 48
    block, features = vae.first_stage_model.decoder.mid.attn_1, noise((1, 64, side, side)).to(device)
    vae.first_stage_model.decode = block.forward  # The convolutions would hide its memory.
    patched, scores = encoders.patch_vae(vae, choice(backend)[0]), 4 * side**4
    assert peak_bytes(lambda: patched.decode(features), device) < scores / 2
    assert device.type == "cuda" or peak_bytes(lambda: vae.decode(features), device) > scores


def test_the_vae_of_a_controlnet_is_not_given_the_models_backend():
    built, vae, heads = controlled_unet(), flux_vae(), []
    control = built.positive[0][1]["control"]
    control.preprocess_image = lambda hint: (heads.append(vae.encode(hint.movedim(1, -1))), hint)[1]
    assert Selected(built.model, "sdpa_math", strict=True).sample(built, steps=1).calls == {"sdpa_math": 8}
    assert heads


def test_the_hooks_go_with_the_last_patched_object():
    gc.collect()
    decode = comfy.sd.VAE.decode
    [patched] = AttentionPackVAESelector.execute(flux_vae(), "auto").args
    assert comfy.sd.VAE.decode is not decode
    del patched
    assert comfy.sd.VAE.decode is decode


def test_the_nodes_refuse_a_quantised_backend_and_a_missing_network():
    with pytest.raises(UserError, match="sage_triton is not at full precision"):
        AttentionPackVAESelector.execute(flux_vae(), "sage_triton")
    with pytest.raises(UserError, match="No text encoder arrived"):
        AttentionPackTextEncoderSelector.execute(None, "auto")
