"""Inputs on which quantised attention is known to go wrong, and the float64 yardstick."""

import torch
import torch.nn.functional as F


def _scaled(tensor, index, factor=1.0, offset=0.0):
    tensor = tensor.clone()
    tensor[index] = tensor[index] * factor + offset
    return tensor


def _channels(count):
    return (..., slice(count))


def _tokens(start, step=None):
    return (..., slice(start, None, step), slice(None))


HARD_INPUTS = {
    "plain": lambda q, k, v: (q, k, v),
    "77 keys": lambda q, k, v: (q, k[:, :, :77], v[:, :, :77]),
    "huge v": lambda q, k, v: (q, k, v * 1e5),
    "fp16 flat scores, v near 3000": lambda q, k, v: (q * 0.01, k, v + 3000),
    "zero padding": lambda q, k, v: (
        _scaled(q, _tokens(-q.shape[2] // 16), 0),
        _scaled(k, _tokens(k.shape[2] // 2), 0),
        v,
    ),
    "equal keys": lambda q, k, v: (q, k[:, :, :1].expand_as(k).contiguous(), v),
    "k offset": lambda q, k, v: (q, _scaled(k, _channels(4), offset=50), v),
    "q offset": lambda q, k, v: (_scaled(q, _channels(4), offset=20), k, v),
    "unbalanced channels": lambda q, k, v: (_scaled(q, _channels(2), 30), _scaled(k, _channels(2), 1 / 30), v),
    "outlier keys": lambda q, k, v: (q * 0.2, _scaled(k, _tokens(0, 512), 30), v),
    "sharp scores": lambda q, k, v: (q * 3, k * 3, v),
}


def hard_input(name, device, shape=(1, 4, 2048, 128)):
    generator = torch.Generator().manual_seed(0)
    normal = [torch.randn(shape, generator=generator) for _ in range(3)]
    dtype = torch.float16 if name.startswith("fp16") else torch.bfloat16
    return tuple(tensor.to(device, dtype) for tensor in HARD_INPUTS[name](*normal))


def reference(q, k, v, attn_mask=None, **options):
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.double()
    return F.scaled_dot_product_attention(q.double(), k.double(), v.double(), attn_mask, **options)


def relative_error(out, expected):
    return ((out.double() - expected.double()).norm() / expected.double().norm()).item()


def worst_row(out, expected):
    return ((out.double() - expected).norm(dim=3) / expected.norm(dim=3)).max().item()
