import pytest
import torch

from attention_pack.attention_backends.adapters import sage_triton_int8, sparse_triton
from attention_pack.attention_backends.adapters.bases import bundled
from attention_pack.attention_backends.auto import measurements
from attention_pack.attention_backends.auto.choice import choose
from attention_pack.attention_backends.call import Call
from attention_pack.attention_backends.calls.bucket import Bucket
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


@pytest.mark.parametrize(("keys", "winner"), [(77, "fa2_triton"), (129, "sage_triton")])
def test_auto_does_not_go_by_a_time_that_was_really_fa2s(monkeypatch, device, keys, winner):
    """The tuner times each backend by name, and so with its handing over."""
    monkeypatch.setattr(bundled, "_gpu", lambda device: named("gfx1201"))
    monkeypatch.setattr(bundled.Bundled, "competes", lambda *_: True)
    query, key = (torch.empty(2, 10, count, 64, dtype=torch.float16, device=device) for count in (4096, keys))
    call = Call(query, key, key)
    measurements.save_tuned(query.device, Bucket.of(call), {"sage_triton": 1.0, "fa2_triton": 1.01})
    assert choose(Request("auto_quantized"), call).backend.name == winner


@pytest.mark.parametrize(("backend", "arch"), [("fa2_triton", "sm90"), ("sage_triton", "gfx1030")])
@pytest.mark.parametrize(("frames", "is_short"), [(16, True), (32, True), (33, False)])
def test_many_short_sequences_get_a_tile_of_their_size(monkeypatch, device, backend, arch, frames, is_short):
    monkeypatch.setattr(bundled, "_gpu", lambda device: named(arch))
    tokens = torch.empty(128, 8, frames, 40, dtype=torch.float16, device=device)
    plan = choose(Request(backend, strict=True), Call(tokens, tokens, tokens))
    assert (plan.backend.name, plan.tile.block_m == 16) == ("fa2_triton" if is_short else backend, is_short)


@pytest.fixture
def long_call_on_hopper(monkeypatch, device):
    monkeypatch.setattr(bundled, "config_family", lambda gpu: "hopper")
    monkeypatch.setattr(bundled, "_gpu", lambda device: named("sm90"))
    tokens = torch.empty(1, 1, 20_000, 128, dtype=torch.bfloat16, device=device)
    return Call(tokens, tokens, tokens)


def test_on_hopper_a_bias_per_key_runs_unquantised_and_padding_does_not(long_call_on_hopper):
    bias = long_call_on_hopper.query.new_zeros(1, 1, 1, 20_000)
    masks = (None, bias == 0, bias)
    plans = [choose(Request("sage_triton"), long_call_on_hopper._replace(mask=mask)) for mask in masks]
    assert [plan.backend.name for plan in plans] == ["sage_triton", "sage_triton", "fa2_triton"]
    assert all(plan.tile.teams for plan in plans)
    assert "a bias per key unquantised" in plans[2].note


@pytest.mark.parametrize(
    ("keys", "size", "causal", "served_by"),
    [
        (6144, 128, False, "fa2_triton"),
        (6145, 128, False, "sage_triton"),
        (20_000, 64, False, "fa2_triton"),
        (20_000, 64, True, "sage_triton"),
    ],
)
def test_on_hopper_only_long_calls_with_wide_heads_are_quantised(long_call_on_hopper, keys, size, causal, served_by):
    query = long_call_on_hopper.query[..., :size]
    call = Call(query, query[:, :, :keys], query[:, :, :keys], causal=causal)
    assert choose(Request("sage_triton"), call).backend.name == served_by


def test_calls_that_hoppers_kernel_does_not_take_start_at_the_next_tile(long_call_on_hopper):
    call = long_call_on_hopper
    pairs = call.query.new_zeros(1, 1, 20_000, 1).expand(-1, -1, -1, 20_000)
    others = (call._replace(causal=True), call._replace(mask=pairs))
    tiles = [choose(Request("sage_triton"), other).tile for other in others]
    # With biases it is the tile for images.
    assert [(tile.teams, tile.block_m) for tile in tiles] == [(False, 128), (False, 64)]


@pytest.mark.parametrize(
    ("arch", "name"),
    [
        *((arch, "sage_triton_int8") for arch in ("sm86", "sm89", "sm120", "gfx1201")),
        *((arch, "sage_triton") for arch in ("sm90", "sm100", "gfx1030", "gfx1100")),
    ],
)
def test_dense_steps_take_the_fastest_int8_kernel_of_the_card(monkeypatch, arch, name):
    for module in (bundled, sage_triton_int8):
        monkeypatch.setattr(module, "detect", lambda _: named(arch))
    monkeypatch.setattr(bundled, "interpreting", lambda: False)
    monkeypatch.setattr(bundled.tuned_tiles, "ladder", lambda *_: ())
    assert sparse_triton.dense_name.__wrapped__(torch.device("cuda", 0)) == name


@pytest.mark.parametrize(("arch", "served_by"), [("gfx1201", "sage_triton"), ("sm89", "sage_triton_int8")])
def test_rdna4_keeps_v_in_16_bits_under_a_mask(monkeypatch, device, arch, served_by):
    monkeypatch.setattr(sage_triton_int8, "detect", lambda _: named(arch))
    tokens = torch.empty(1, 1, 64, 64, dtype=torch.float16, device=device)
    call = Call(tokens, tokens, tokens, tokens[:, :, :1])
    assert choose(Request("sage_triton_int8", strict=True), call).backend.name == served_by
