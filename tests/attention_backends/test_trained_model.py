"""A trained diffusion model draws the same picture on our kernels as on SDPA. `pytest -s` prints the PSNR."""

import pytest
import torch

from attention_pack import attention
from attention_pack.attention_backends.state import tuned_tiles
from attention_pack.kernels.configs.tile import Tile

pytestmark = pytest.mark.slow

MODEL = "google/ddpm-cifar10-32"
STEPS = 5
LEAST_PSNR = {"fa2_triton": 60, "sage_triton": 50, "sage_triton_fp8": 40}


class Processor:
    """The model's attention block, one head of 256 channels, with the attention itself in fp16."""

    def __init__(self, attend):
        self.attend = attend

    def __call__(self, block, hidden_states, temb=None, **_):
        tokens = block.group_norm(hidden_states.flatten(2)).transpose(1, 2)
        query, key, value = (project(tokens)[:, None].half() for project in (block.to_q, block.to_k, block.to_v))
        out = block.to_out[0](self.attend(query, key, value)[:, 0].float())
        return hidden_states + out.transpose(1, 2).reshape(hidden_states.shape)


@pytest.fixture(scope="module")
def draw():
    from diffusers import DDIMScheduler, UNet2DModel
    from diffusers.models.attention_processor import Attention

    unet, scheduler = UNet2DModel.from_pretrained(MODEL), DDIMScheduler.from_pretrained(MODEL)
    scheduler.set_timesteps(STEPS)

    @torch.no_grad()
    def draw(attend, device):
        for block in unet.to(device).modules():
            if isinstance(block, Attention):
                block.set_processor(Processor(attend))
        picture = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0)).to(device)
        for timestep in scheduler.timesteps:
            picture = scheduler.step(unet(picture, timestep).sample, timestep, picture).prev_sample
        return picture.clamp(-1, 1) / 2

    return draw


def psnr(picture, expected):
    return -10 * (picture - expected).square().mean().log10().item()


def test_the_picture_is_the_same(draw, device, tap):
    expected = draw(torch.nn.functional.scaled_dot_product_attention, device)
    blind = psnr(draw(lambda query, key, value: torch.zeros_like(value), device), expected)
    print(f"\nno attention: {blind:.1f} dB")
    assert blind < 30
    for backend, least in LEAST_PSNR.items():
        launches = tap(backend)
        if device.type == "cpu":  # The interpreter takes its time per tile.
            tuned_tiles.save(device, backend.replace("_triton", ""), 256, Tile(256, 64, 4, 1))
        picture = draw(lambda *tensors, name=backend: attention(*tensors, backend=name, strict=True), device)
        print(f"{backend}: {psnr(picture, expected):.1f} dB")
        assert len(launches.calls) == 6 * STEPS
        assert psnr(picture, expected) > least
