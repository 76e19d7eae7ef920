"""The slow way through: odd inputs, short memory, and errors that come one operation late."""

import functools
import threading

import pytest
import torch
from torch.overrides import TorchFunctionMode

from attention_pack import attention
from attention_pack.attention_backends import dispatch, status
from attention_pack.attention_backends.auto.host import Host
from attention_pack.attention_backends.backend import Tolerance
from attention_pack.attention_backends.dispatch import attend
from attention_pack.attention_backends.guard import checked_call, device_state
from attention_pack.attention_backends.guard.guarded_run import GuardedRun
from attention_pack.attention_backends.plan import Refused, Request
from attention_pack.attention_backends.registry import BACKENDS
from support.calls import noise, normal_call, one_nan, right_output, zeros
from support.hard_inputs import relative_error

CPU = torch.device("cpu")


def odd_call(name, device):
    call = normal_call(device, (1, 1, 64, 64))
    if name == "one large key":
        call.key[:, :, 5] *= 1000
        return call
    bias = torch.zeros(1, 1, 64, 64, device=device)
    bias[..., 5] = {"bias of 1e7": 1e7, "largest bias": torch.finfo(torch.float32).max}[name]
    return call._replace(mask=bias)


def test_the_last_resort_stays_in_float32_though_comfyui_allows_half(device):
    before = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        call = odd_call("largest bias", device)
        assert relative_error(attend(Request("sdpa_math"), call), right_output(call)) < 0.001
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(before)


@pytest.mark.parametrize("name", ["one large key", "bias of 1e7", "largest bias"])
@pytest.mark.parametrize("backend", ["sage_triton", "fa2_triton", "sdpa"])
def test_a_really_odd_input_gets_the_right_output_and_costs_no_backend(backend, name, device):
    call = odd_call(name, device)
    for _ in range(2):
        assert relative_error(attend(Request(backend), call), right_output(call)) < 0.15
    assert status.set_aside(device) == []
    plain = normal_call(device, (1, 1, 64, 64), mask=None if call.mask is None else call.mask * 0)
    assert relative_error(attend(Request(backend, strict=True), plain), right_output(plain)) < 0.02


@pytest.fixture
def picky(tap):
    """sdpa_flash, made to overflow on large values. Gives its launches, a plain call and an odd one."""
    launches = tap("sdpa_flash", lambda out, tile: one_nan(out, tile) if launches.calls[-1].value.max() > 50 else out)
    plain = normal_call()
    return launches, plain, plain._replace(value=plain.value * 100)


def test_in_a_run_only_the_odd_layer_goes_elsewhere_at_the_cost_of_one_repeat(picky):
    (_, plain, odd), said = picky, []
    run = GuardedRun(lambda *message: said.append(message))
    for calls in [[plain] * 4] + [[plain, odd, plain, plain]] * 5:
        outs = run.evaluate(lambda calls=calls: [attend(Request("sdpa_flash"), call) for call in calls], CPU)
        assert all(relative_error(out, right_output(call)) < 0.002 for out, call in zip(outs, calls, strict=True))
    assert (run.calls, run.fallbacks, run.redone, said) == ({"sdpa_flash": 19, "sdpa": 5}, 5, 1, [])
    [note] = run.notes
    assert "right on plain inputs" in note
    assert status.set_aside(CPU) == []


def test_a_model_whose_every_call_is_odd_seldom_pays_for_both_launches(picky):
    (launches, plain, odd), run = picky, GuardedRun()
    run.evaluate(lambda: [attend(Request("sdpa_flash"), odd) for _ in range(200)], CPU)
    assert run.calls == {"sdpa": 200}
    assert len(launches.calls) < 60
    run.evaluate(lambda: [attend(Request("sdpa_flash"), plain) for _ in range(checked_call.ODD_STREAK + 5)], CPU)
    assert run.calls["sdpa_flash"] >= 5


def test_strict_stops_on_an_odd_input_and_the_backend_stays(picky):
    _, plain, odd = picky
    with pytest.raises(Refused, match=r"returned NaN.*right on plain inputs"):
        attend(Request("sdpa_flash", strict=True), odd)
    assert relative_error(attend(Request("sdpa_flash", strict=True), plain), right_output(plain)) < 0.002


def test_a_fault_in_one_kind_of_call_costs_only_that_kind(tap):
    launches = tap("sdpa_flash", lambda out, tile: noise(out, tile) if launches.calls[-1].mask is not None else out)
    masked = normal_call(mask=torch.arange(48).view(1, 1, 1, 48) < 40)
    assert relative_error(attend(Request("sdpa_flash"), masked), right_output(masked)) < 0.002
    status.forget()
    [row] = status.set_aside(CPU)
    assert (row["whole"], "key mask" in row["message"]) == (False, True)
    attend(Request("sdpa_flash", strict=True), normal_call())


def test_a_backend_that_drops_a_bias_is_guilty(monkeypatch):
    run = BACKENDS["sdpa_flash"].run
    monkeypatch.setitem(vars(BACKENDS["sdpa_flash"]), "run", lambda call, *rest: run(call._replace(mask=None), *rest))
    attend(Request("sdpa_flash"), normal_call(mask=torch.linspace(-9, 9, 48).view(1, 1, 1, 48)))
    assert [row["cause"] for row in status.set_aside(CPU)] == ["wrong"]


def test_a_backends_own_tolerance_holds_for_the_verdict_and_the_spot_check(tap, monkeypatch):
    launches, run = tap("sdpa_flash", lambda out, tile: out * 0.3), GuardedRun()
    monkeypatch.setitem(vars(BACKENDS["sdpa_flash"]), "tolerance", lambda call: Tolerance(0.8, 0.8))
    forward = functools.partial(attend, Request("sdpa_flash"), normal_call())
    for _ in range(3):
        run.evaluate(forward, CPU)
    assert (run.calls, run.redone) == ({"sdpa_flash": 3}, 0)
    launches.fault = zeros
    run.evaluate(forward, CPU)
    assert (run.redone, status.set_aside(CPU)[0]["backend"]) == (1, "sdpa_flash")


@pytest.mark.parametrize("backend", ["sdpa", "fa2_triton"])
@pytest.mark.parametrize("first_use", [True, False])
@pytest.mark.parametrize(("key_heads", "room", "groups"), [(6, 3, [3, 3]), (6, 2, [2, 2, 2]), (2, 2, [1] * 6)])
def test_short_memory_is_met_with_groups_of_heads(backend, first_use, key_heads, room, groups, device, tap, logged):
    def short(out, tile):
        if out.shape[1] > room:
            raise torch.OutOfMemoryError
        return out

    launches, call = tap(backend), normal_call(device, (1, 6, 16, 32), key_heads=key_heads)
    request = Request(backend, strict=True)
    if not first_use:
        attend(request, call)
    launches.fault = short
    assert relative_error(attend(request, call), right_output(call)) < 0.002
    launches.calls.clear()
    assert relative_error(attend(request, call), right_output(call)) < 0.002
    assert [piece.query.shape[1] for piece in launches.calls] == groups
    assert logged() == [f"Attention Pack: Memory was short, so {backend} works through the heads in groups."]
    assert status.set_aside(device) == []


class LateFailingSdpa(TorchFunctionMode):
    """As on ROCm wheels that lack its kernels: fused SDPA returns, and the next operation raises, once."""

    pending = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        if function is torch.nn.functional.scaled_dot_product_attention and torch.backends.cuda.flash_sdp_enabled():
            self.pending = True
            return torch.zeros_like(out)
        if self.pending and function.__name__ in ("add_", "amax", "sum", "mul"):
            self.pending = False
            raise RuntimeError("CUDA error: invalid argument\nSearch for `hipErrorInvalidValue'")
        return out


@pytest.mark.parametrize("backend", ["auto", "sdpa", "sdpa_flash", "flash_ck"])
@pytest.mark.parametrize("with_host", [False, True])
def test_sdpa_that_fails_one_operation_late_is_set_aside_and_the_work_goes_on(backend, with_host):
    def pytorch(call):
        return torch.nn.functional.scaled_dot_product_attention(*call.tensors)

    call = normal_call(host=Host("attention_pytorch", pytorch, uses_sdpa=True) if with_host else None)
    expected = right_output(call)
    for _ in range(2):
        with LateFailingSdpa(), GuardedRun() as run:
            outs = run.evaluate(lambda: [attend(Request(backend), call) * 1 for _ in range(3)], CPU)
        assert all(relative_error(out, expected) < 0.002 for out in outs)
        assert run.calls == {"sdpa_math": 3}
    rows = status.set_aside(CPU)
    assert "sdpa" in [row["backend"] for row in rows]
    assert all(row["cause"] == "raised" and "hipErrorInvalidValue" in row["message"] for row in rows)


def test_an_error_that_was_pending_before_the_call_costs_no_backend():
    with LateFailingSdpa() as mode:
        call = normal_call()
        mode.pending = True
        with pytest.raises(RuntimeError, match="invalid argument"):
            attention(*call.tensors, backend="sdpa_flash")
    assert status.set_aside(CPU) == []


def test_what_one_device_learns_leaves_anothers_plans_alone(tap):
    other = device_state.of(torch.device("meta"))
    other.plans["a signature"] = "a plan"
    tap("sdpa_flash", zeros)
    attend(Request("sdpa_flash"), normal_call())
    assert (other.plans, other.proved) == ({"a signature": "a plan"}, set())


def test_threads_that_meet_a_fault_together_all_get_the_right_output(tap):
    together, call, errors = threading.Barrier(3, timeout=60), normal_call(), []
    launches = tap(
        "sdpa_flash", lambda out, tile: together.wait() * 0 + out * 0 if len(launches.calls) <= 3 else out * 0
    )

    def work():
        for _ in range(5):
            errors.append(relative_error(attend(Request("sdpa_flash"), call), right_output(call)))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [error < 0.002 for error in errors] == [True] * 15
    assert dispatch.planned(Request("sdpa_flash"), call).backend.name == "sdpa"
