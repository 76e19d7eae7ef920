"""Small attention calls, and ways to watch or spoil the backends that take them."""

import torch

from attention_pack.attention_backends.call import Call
from attention_pack.attention_backends.registry import BACKENDS
from support.hard_inputs import reference


def normal_call(device="cpu", shape=(1, 2, 48, 64), keys=None, key_heads=None, dtype=torch.float16, seed=0, **fields):
    """Standard normal inputs, laid out in memory as ComfyUI's are."""
    batches, heads, queries, size = shape
    generator = torch.Generator().manual_seed(seed)
    sizes = [(queries, heads), *[(keys or queries, key_heads or heads)] * 2]
    tensors = (torch.randn(batches, tokens, count, size, generator=generator) for tokens, count in sizes)
    return Call(*(tensor.to(device, dtype).transpose(1, 2) for tensor in tensors), **fields)


def right_output(call):
    mask = call.mask
    if call.causal and mask is not None:
        seen = torch.ones(call.query.shape[2], call.key.shape[2], dtype=torch.bool, device=mask.device).tril()
        mask = mask & seen if mask.dtype == torch.bool else torch.where(seen, mask, -torch.inf)
    causal = call.causal and mask is None
    return reference(*call[:3], mask, is_causal=causal, scale=call.scale, enable_gqa=call.grouped)


class Tap:
    """Records a backend's launches. While `fault` is set, `fault(out, tile)` replaces its output."""

    def __init__(self, monkeypatch, name, fault=None):
        self.tiles = []
        self.calls = []
        self.fault = fault
        self._run = BACKENDS[name].run
        monkeypatch.setitem(vars(BACKENDS[name]), "run", self._tapped)

    def _tapped(self, call, tile, overflow):
        self.tiles.append(tile)
        self.calls.append(call)
        out = self._run(call, tile, overflow)
        return self.fault(out, tile) if self.fault else out


def raises(out, tile):
    raise RuntimeError("planted fault")


def zeros(out, tile):
    return torch.zeros_like(out)


def noise(out, tile):
    values = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    return values.to(out.device, out.dtype) * out.std()


def one_nan(out, tile):
    out[0, 0, 1, 2] = torch.nan
    return out
