"""sparse_triton through `attention`: what runs sparse, what runs dense, and what is refused."""

import pytest
import torch

from attention_pack import attention
from attention_pack.attention_backends import registry, status
from attention_pack.attention_backends.adapters import sparse_triton
from attention_pack.attention_backends.adapters.bases import bundled
from attention_pack.attention_backends.adapters.sparse_triton import dense_name
from attention_pack.attention_backends.auto.choice import choose
from attention_pack.attention_backends.call import Call
from attention_pack.attention_backends.plan import Request
from attention_pack.system.errors import UserError
from support.calls import normal_call, right_output
from support.hard_inputs import reference, relative_error
from support.sparse_inputs import clustered


def test_a_density_is_obeyed_at_any_length(device):
    inputs = clustered(20, 250, device=device)
    error = relative_error(attention(*inputs, backend="sparse_triton", density=0.25, strict=True), reference(*inputs))
    assert 0.03 < error < 0.6


@pytest.mark.parametrize(
    ("options", "why"),
    [({}, "short calls"), ({"is_causal": True, "density": 0.5}, "mask differs between queries")],
)
def test_calls_that_cannot_gain_run_dense_even_under_strict(device, tap, logged, options, why):
    dense = tap(dense_name(device))
    call = normal_call(device, causal=options.get("is_causal", False))
    out = attention(*call.tensors, backend="sparse_triton", strict=True, **options)
    assert len(dense.calls) == 1
    assert relative_error(out, right_output(call)) < 0.02
    assert any(why in line and "dense, on sage_triton" in line for line in logged())


@pytest.mark.parametrize(
    ("queries", "keys", "size", "is_dense"),
    [(32760, 32760, 128, False), (4096, 40000, 64, False), (32760, 512, 128, True), (32760, 32760, 160, True)],
)
def test_which_shapes_run_sparse(queries, keys, size, is_dense):
    q, k = (torch.empty(1, 2, count, size, device="meta") for count in (queries, keys))
    assert bool(sparse_triton.BACKEND.hands_over(Call(q, k, k))) == is_dense


def test_auto_never_picks_it():
    assert sparse_triton.BACKEND not in registry.contenders(torch.device("cuda"), quantized=False)
    assert not sparse_triton.BACKEND.competes(torch.device("cuda"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": 0}, "from 0.01 to 0.5"),
        ({"max_error": float("nan")}, "from 0.01 to 0.5"),
        ({"density": 10}, "above 0 and up to 1"),
        ({"density": 0.1, "max_error": 0.1}, "not both"),
        ({"density": 0.1, "backend": "auto"}, "auto has no use for them"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(UserError, match=message):
        attention(*normal_call().tensors, **{"backend": "sparse_triton", **options})


def test_the_guard_catches_it_too(device, monkeypatch):
    monkeypatch.setattr(sparse_triton.SparseTriton, "hands_over", lambda *_: None)
    monkeypatch.setattr(sparse_triton.SparseTriton, "run", lambda _, call, *__: torch.zeros_like(call.query))
    call = normal_call(device)
    assert relative_error(attention(*call.tensors, backend="sparse_triton"), right_output(call)) < 0.002
    assert {row["backend"] for row in status.set_aside(device)} == {"sparse_triton"}


def test_on_a_gpu_float32_is_narrowed_only_by_a_backend_that_was_asked_for(device, monkeypatch):
    fa2, call = registry.BACKENDS["fa2_triton"], normal_call(device, dtype=torch.float32)
    monkeypatch.setitem(vars(fa2), "why_unavailable", lambda _: None)
    monkeypatch.setattr(registry, "contenders", lambda *_: [fa2])
    monkeypatch.setattr(bundled, "interpreting", lambda: False)
    assert choose(Request("fa2_triton", strict=True), call).backend is fa2
    assert choose(Request("fa2_triton", full_precision=True), call).backend is not fa2
    assert choose(Request("auto"), call).backend is not fa2
