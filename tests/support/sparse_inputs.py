"""Inputs with the structure that sparse attention needs, and the kernel called directly."""

import torch

from attention_pack.kernels.configs.tile import Tile
from attention_pack.kernels.sparse.forward import Settings, forward
from attention_pack.system.gpu import detect

TILE = Tile(64, 64, warps=4, stages=2)


def clustered(
    queries,
    keys,
    size=32,
    *,
    batches=1,
    heads=1,
    key_heads=None,
    nats=9.0,
    noise=0.3,
    dtype=torch.float16,
    device="cpu",
):
    """Tokens lie at random on a ring, and attend to their neighbours there. Their own order tells nothing."""
    generator = torch.Generator().manual_seed(0)
    ring = torch.linalg.qr(torch.randn(size, 2, generator=generator)).Q.T

    def draw(count, planes):
        angles = torch.rand(batches, count, planes, generator=generator) * 2 * torch.pi
        points = torch.stack([angles.cos(), angles.sin()], -1) @ ring
        return points, torch.randn(points.shape, generator=generator)

    (q, q_noise), (k, k_noise) = draw(queries, heads), draw(keys, key_heads or heads)
    length = (nats * size**0.5) ** 0.5
    v = k * size**0.5 + torch.randn(k.shape, generator=generator)
    return [
        x.to(device, dtype).transpose(1, 2) for x in (q * length + noise * q_noise, k * length + noise * k_noise, v)
    ]


def in_ring_order(q, k, v):
    """One clustered head with neighbours side by side, so that it needs no grouping."""
    plane = torch.linalg.svd(k[0, 0].float().cpu(), full_matrices=False).Vh[:2].to(k.device)
    queries, keys = (torch.atan2(*plane @ x[0, 0].float().T).argsort() for x in (q, k))
    return q[:, :, queries], k[:, :, keys], v[:, :, keys]


def small_objects(objects, queries, keys, device="cpu", size=128):
    """One background. Each of the first queries depends on the key of its number, which lies apart from all others."""
    generator = torch.Generator().manual_seed(0)
    axes = torch.linalg.qr(torch.randn(size, size, generator=generator)).Q.T
    q, k, v = (0.1 * torch.randn(count, size, generator=generator) for count in (queries, keys, keys))
    q, k, v = q + 3 * axes[-1], k + 3 * axes[-1], v + size**0.5 * axes[-1]
    q[:objects] += 13 * axes[:objects]
    k[:objects] += 13 * axes[:objects]
    v[:objects] = size**0.5 * axes[:objects]
    return [x.to(device, torch.float16)[None, None] for x in (q, k, v)]


def run_sparse(q, k, v, mask=None, *, tile=TILE, gpu=None, overflow=None, pattern=None, max_error=0.1, **settings):
    gpu = gpu or detect(q.device)
    return forward(q, k, v, mask, q.shape[3] ** -0.5, Settings(max_error, **settings), tile, gpu, overflow, pattern)
