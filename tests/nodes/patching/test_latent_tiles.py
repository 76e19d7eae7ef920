"""Tiles keep their numbers while a latent is denoised, in whatever order they come."""

import pytest
import torch

import sandbox.comfyui  # noqa: F401
from attention_pack.nodes.patching.forward_pass.sparse.latent_tiles import LatentTiles


def latents(renewed):
    """One flat picture under falling noise, of which each step renews a share."""
    generator = torch.Generator().manual_seed(0)
    picture, noise = (torch.randn(1, 16, *size, generator=generator) for size in ((1, 1, 1), (3, 20, 60)))
    for level in (0.9, 0.7, 0.4, 0.1):
        noise = (1 - renewed) ** 0.5 * noise + renewed**0.5 * torch.randn(noise.shape, generator=generator)
        yield level * noise + (1 - level) * picture


@pytest.mark.parametrize("renewed", [0, 0.7])
def test_tiles_that_trade_places_keep_their_numbers(renewed):
    tiles, orders = LatentTiles(), [(0, 1, 2), (2, 0, 1), (1, 2, 0), (2, 1, 0)]
    for step, x, order in zip((0, 1, 4, 5), latents(renewed), orders, strict=True):
        assert tuple(tiles.number_of(x.split(20, -1)[index], step) for index in order) == order


def test_tiles_that_move_are_new():
    tiles = LatentTiles()
    steps = enumerate(latents(0))
    numbers = [tiles.number_of(tile, step) for step, x in steps for tile in x.roll(step, -1).split(30, -1)]
    assert numbers == list(range(8))


def test_a_whole_latent_is_known_even_under_new_noise_and_in_a_second_pass():
    tiles = LatentTiles()
    assert {tiles.number_of(x, step) for step, x in enumerate(latents(1)) for _ in range(2)} == {0}
