"""The log-sum-exp of the optional packages, through stand-ins with the keywords and layouts of their source."""

import types

import pytest
import torch

from attention_pack import attention
from attention_pack.attention_backends.registry import BACKENDS
from support.calls import normal_call


def exact(q, k, v, scale):
    """B, N, H, D in and out, and B, H, N."""
    scores = torch.einsum("bnhd,bmhd->bhnm", q.float(), k.float()) * scale
    return torch.einsum("bhnm,bmhd->bnhd", scores.softmax(3), v.float()).to(q.dtype), scores.logsumexp(3)


def flash_2(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, return_attn_probs=False):
    return (*exact(q, k, v, softmax_scale), None) if return_attn_probs else None


def flash_3(q, k, v, softmax_scale=None, causal=False, return_attn_probs=False):
    return exact(q, k, v, softmax_scale) if return_attn_probs else None


def flash_4(q, k, v, softmax_scale=None, causal=False, return_lse=False):
    return exact(q, k, v, softmax_scale) if return_lse else None


def sage_2(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False):
    return exact(q, k, v, sm_scale) if return_lse and tensor_layout == "NHD" else None


def xformers(query, key, value, attn_bias=None, p=0.0, scale=None):
    out, lse = exact(query, key, value, scale)
    return out, torch.nn.functional.pad(lse, (0, -lse.shape[2] % 32), value=torch.inf)


MODULES = {
    "flash_attn": {"flash_attn_func": flash_2},
    "flash_attn_3": {"flash_attn_func": flash_3},
    "flash_attn_4": {"flash_attn_func": flash_4},
    "sageattention": {"sageattn": sage_2, "sageattn_qk_int8_pv_fp16_triton": None},
    "xformers": {"memory_efficient_attention_forward_requires_grad": xformers},
}


@pytest.mark.parametrize("name", MODULES)
def test_each_is_asked_in_its_own_way(name, monkeypatch):
    monkeypatch.setattr(type(BACKENDS[name]), "module", types.SimpleNamespace(**MODULES[name]))
    monkeypatch.setitem(vars(BACKENDS[name]), "why_unavailable", lambda device: None)
    monkeypatch.setitem(vars(BACKENDS[name]), "refusals", lambda call: [])
    tensors = normal_call().tensors
    out, lse = attention(*tensors, scale=0.2, backend=name, strict=True, return_lse=True)
    torch.testing.assert_close((out.transpose(1, 2), lse), exact(*(x.transpose(1, 2) for x in tensors), 0.2))
