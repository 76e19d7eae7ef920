import pytest
import torch

from attention_pack.attention_backends import bundled
from attention_pack.attention_backends.auto.choice import choose
from attention_pack.attention_backends.call import Call
from attention_pack.attention_backends.plan import Request
from attention_pack.system.gpu import named


@pytest.mark.parametrize(
    ("backend", "arch", "queries", "keys", "served_by"),
    [
        ("sage_triton", "gfx1201", 4096, 77, "fa2_triton"),
        ("sage_triton_fp8", "gfx1201", 4096, 128, "fa2_triton"),
        ("sage_triton", "sm90", 4096, 512, "fa2_triton"),
        ("sage_triton", "gfx1201", 4096, 129, "sage_triton"),
        ("sage_triton", "gfx1201", 256, 77, "sage_triton"),
        ("sage_triton", "gfx1030", 4096, 77, "sage_triton"),
        ("sage_triton_32x16", "gfx1201", 4096, 77, "sage_triton_32x16"),
    ],
)
def test_few_keys_run_unquantised_where_that_is_faster(monkeypatch, device, backend, arch, queries, keys, served_by):
    monkeypatch.setattr(bundled, "_gpu", lambda device: named(arch))
    query, key = (torch.empty(2, 10, count, 64, dtype=torch.float16, device=device) for count in (queries, keys))
    plan = choose(Request(backend, strict=True), Call(query, key, key))
    assert (plan.backend.name, plan.fell_back) == (served_by, False)
    assert ("unquantised, on fa2_triton" in plan.note) == (served_by != backend)
