"""The guard's defences, with planted faults on any machine and real ones on a GPU."""

import functools
import gc
import threading
import tracemalloc
import weakref

import pytest
import torch

from attention_pack import attention
from attention_pack.attention_backends import dispatch, plan, status
from attention_pack.attention_backends.auto.host import Host
from attention_pack.attention_backends.dispatch import attend
from attention_pack.attention_backends.guard import checked_call, checked_launch, flag, watch
from attention_pack.attention_backends.guard.guarded_run import NO_CULPRIT, GuardedRun
from attention_pack.attention_backends.plan import Refused, Request
from attention_pack.attention_backends.registry import BACKENDS
from attention_pack.kernels.configs.tile import Tile
from attention_pack.kernels.launcher import replay
from attention_pack.system.errors import UserError
from support.calls import noise, normal_call, one_nan, raises, right_output, zeros
from support.hard_inputs import hard_input, relative_error

LAYERS = 3
CPU = torch.device("cpu")
FAULTS = [(raises, "planted fault"), (one_nan, "NaN or inf"), (zeros, "returned zeros"), (noise, "wrong values")]


def without_spot_checks(monkeypatch):
    monkeypatch.setattr(watch, "next_spot", lambda call: watch.Spot(None, 1, 10**9, 0))


class Sampling:
    """A sampling run of a model that, like Flux in fp16, hides NaN from its output."""

    def __init__(self, request, device=CPU, call=None):
        self.request, self.device = request, device
        self.call = call or normal_call(device)
        self.messages, self.caught, self.passes = [], [], 0
        self.run = GuardedRun(lambda *said: self.messages.append(said), lambda *seen: self.caught.append(seen))

    def model(self, attend_with):
        hidden = self.call.value
        for _ in range(LAYERS):
            hidden = (hidden + attend_with(self.call._replace(value=hidden))).to(hidden.dtype).nan_to_num()
        return hidden

    def forward(self):
        self.passes += 1
        return self.model(lambda call: attend(self.request, call))

    def step(self):
        """The error of one evaluation."""
        return relative_error(self.run.evaluate(self.forward, self.device), self.model(right_output))


@pytest.mark.parametrize("backend", ["fa2_triton", "sage_triton", "sdpa"])
@pytest.mark.parametrize(("fault", "cause"), FAULTS)
def test_a_fault_on_first_use_never_reaches_the_caller(backend, fault, cause, device, tap, logged):
    launches = tap(backend, fault)
    call = normal_call(device)
    for _ in range(2):
        assert relative_error(attention(*call[:3], backend=backend), right_output(call)) < 0.002
    own = [tile for tile, made in zip(launches.tiles, launches.calls, strict=True) if made.query is call.query]
    assert own == list(BACKENDS[backend].tiles(call))
    [message] = logged()
    assert message.startswith(f"Attention Pack: {backend} ")
    assert cause in message


@pytest.mark.parametrize(("fault", "cause"), FAULTS)
def test_a_fault_from_step_3_on_costs_one_redo_and_one_message(fault, cause, device, tap):
    launches, sampling = tap("sdpa_flash"), Sampling(Request("sdpa_flash"), device)
    for step in range(6):
        launches.fault = fault if step >= 3 else None
        assert sampling.step() < 0.002
    [(message, backend)] = sampling.messages
    assert backend == "sdpa_flash"
    assert cause in message
    assert sampling.run.notes == [message]
    assert [seen[1] for seen in sampling.caught] == ["sdpa_flash"]
    assert sampling.passes == (6 if fault is raises else 7)
    assert sampling.run.calls["sdpa_flash"] == sampling.run.fallbacks == 3 * LAYERS
    assert sampling.run.calls.total() == 6 * LAYERS


def test_garbage_too_large_to_square_is_caught(tap):
    tap("sdpa_flash", lambda out, tile: out * 1e30)
    call = normal_call(dtype=torch.bfloat16)
    assert relative_error(attention(*call[:3], backend="sdpa_flash"), right_output(call)) < 0.01
    assert "far too large" in status.set_aside(CPU)[0]["message"]


def test_a_fault_that_comes_and_goes_is_caught_when_it_returns(tap):
    launches, sampling = tap("sdpa_flash"), Sampling(Request("sdpa_flash"))
    launches.fault = lambda out, tile: one_nan(out, tile) if len(launches.calls) in (2, 8) else out
    assert sampling.step() < 0.002
    assert (sampling.run.notes, sampling.messages) == ([NO_CULPRIT], [])
    assert sampling.step() < 0.002
    assert (sampling.run.redone, [backend for _, backend in sampling.messages]) == (1, ["sdpa_flash"])


def test_a_bundled_kernel_raises_the_flag_itself(device, monkeypatch):
    sampling, backend = Sampling(Request("fa2_triton"), device), BACKENDS["fa2_triton"]
    assert sampling.step() < 0.002
    run = backend.run

    def spoiled(call, tile, overflow):
        value = call.value.clone()
        value[0, 0, 0, 0] = torch.inf
        return run(call._replace(value=value), tile, overflow)

    monkeypatch.setitem(vars(backend), "run", spoiled)
    without_spot_checks(monkeypatch)
    assert sampling.step() < 0.002
    assert sampling.run.redone == 1
    assert [row["cause"] for row in status.set_aside(device)] == ["overflow"]


@pytest.mark.parametrize("backend", ["fa2_triton", "sdpa_flash"])
def test_a_healthy_run_checks_once_and_redoes_nothing(backend, device, tap, monkeypatch):
    launches, sampling = tap(backend), Sampling(Request(backend), device)
    assert sampling.step() < 0.002
    monkeypatch.setattr(checked_launch, "attempt", None)
    monkeypatch.setattr(dispatch.choice, "choose", None)
    assert sampling.step() < 0.002
    assert (sampling.passes, len(launches.calls), sampling.messages) == (2, 2 * LAYERS, [])
    assert sampling.run.calls == {backend: 2 * LAYERS}


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["fa2_triton", "sdpa_flash"])
def test_no_call_waits_for_the_gpu(backend, device):
    sampling = Sampling(Request(backend), device)
    sampling.step()

    def forward():
        torch.cuda.set_sync_debug_mode("error")
        try:
            return sampling.forward()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    sampling.run.evaluate(forward, device)
    assert sampling.run.calls == {backend: 2 * LAYERS}


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_nan_in_the_last_call_is_seen_however_many_calls_were_expected(layers, device, tap, monkeypatch):
    launches, run, call = tap("sdpa_flash"), GuardedRun(), normal_call(device)
    without_spot_checks(monkeypatch)

    def forward(layers, fault):
        for layer in range(1, layers + 1):
            launches.fault = fault if layer == layers else None
            out = attend(Request("sdpa_flash"), call)
        return out

    run.evaluate(lambda: forward(2, None), device)
    assert run.evaluate(lambda: forward(layers, one_nan), device).isfinite().all()
    assert run.redone == 1


def test_nan_is_seen_past_the_last_slot(tap):
    launches, run, call = tap("sdpa_flash"), GuardedRun(), normal_call()

    def forward():
        for index in range(2 * flag.SLOTS + 5):
            launches.fault = one_nan if index == 7 else None
            last = attend(Request("sdpa_flash"), call)
        return last

    run.evaluate(forward, CPU)
    assert run.redone == 1
    assert run.calls["sdpa_flash"] == 7


@pytest.mark.parametrize(("lengths", "passes_per_run"), [((60,), 20), ((12,), 1), ((12, 8), 5)])
def test_the_spot_check_comes_to_every_call_and_head_in_one_round(lengths, passes_per_run, monkeypatch):
    heads, seen = 12, set()
    calls = [normal_call(shape=(1, heads, 4, 8), dtype=torch.float32, seed=seed) for seed in range(max(lengths))]

    class Recording(watch.Reference):
        def errors(self, out):
            number = next(number for number, call in enumerate(calls) if call is self.call)
            seen.update((number, head) for sample in self.samples for head in range(heads)[sample.place[1]])
            return super().errors(out)

    monkeypatch.setattr(watch, "Reference", Recording)
    for number, length in enumerate(lengths * (max(lengths) + 1)):
        if not number % passes_per_run:
            run = GuardedRun()
        run.evaluate(lambda length=length: [attend(Request("sdpa"), call) for call in calls[:length]], CPU)
    assert len(seen) == max(lengths) * heads


@pytest.mark.parametrize(("layer", "batch", "head"), [(0, 0, 0), (1, 1, 4), (2, 0, 5)])
def test_one_bad_head_of_one_layer_is_caught(layer, batch, head, tap):
    def spoil(out, tile):
        if len(launches.calls) % LAYERS == layer:
            out[batch, head] = 0
        return out

    sampling, launches = Sampling(Request("sdpa_flash"), call=normal_call(shape=(2, 6, 48, 64))), tap("sdpa_flash")
    sampling.step()
    launches.fault = spoil
    errors = [sampling.step() for _ in range(2 * LAYERS)]
    assert [backend for _, backend in sampling.messages] == ["sdpa_flash"]
    assert errors[-1] < 0.002


@pytest.mark.parametrize("backend", ["sdpa_flash", "fa2_triton"])
def test_outside_a_run_nan_is_caught_within_a_few_calls(backend, device, tap, logged):
    launches, call = tap(backend), normal_call(device, (1, 1, 16, 64))
    with torch.inference_mode():  # The flag is made in here, and used outside.
        for _ in range(2):
            attention(*call.tensors, backend=backend)
    launches.fault = one_nan
    spoiled = [attention(*call.tensors, backend=backend).isnan().any().item() for _ in range(60)]
    assert not any(spoiled[dispatch.LOOK_EVERY if device == CPU else 2 * dispatch.SMALL_LOOK_EVERY :])
    assert any(f"{backend} returned NaN" in line for line in logged())


def test_outside_a_run_one_flagged_call_has_the_next_ones_checked(device):
    call = normal_call(device, (1, 1, 16, 64))
    for number in range(2 * (dispatch.LOOK_EVERY if device == CPU else dispatch.SMALL_LOOK_EVERY) + 2):
        attention(call.query, call.key, call.value * (torch.nan if number == 1 else 1), backend="fa2_triton").cpu()
    assert dispatch.planned(Request("fa2_triton"), call).doubts
    assert status.set_aside(device) == []


@pytest.mark.parametrize("spoil", [lambda out, _: None, lambda out, _: out.float(), lambda out, _: out[:, :1]])
@pytest.mark.parametrize("in_a_run", [False, True])
def test_a_result_of_the_wrong_form_is_caught_in_mid_run(spoil, in_a_run, tap):
    launches, call, run = tap("sdpa_flash"), normal_call(), GuardedRun()
    forward = functools.partial(attend, Request("sdpa_flash"), call)
    for launches.fault in (None, None, spoil):
        out = run.evaluate(forward, CPU) if in_a_run else forward()
    assert (out.dtype, relative_error(out, right_output(call)) < 0.002) == (torch.float16, True)
    assert "wrong shape or dtype" in status.set_aside(CPU)[0]["message"]


def test_the_last_resort_is_checked_too(tap):
    tap("sdpa_math", noise)
    sampling = Sampling(Request("sdpa_math"))
    assert sampling.step() < 0.002
    assert (set(sampling.run.calls), sampling.messages[0][1]) == ({"sdpa"}, "sdpa_math")
    tap("sdpa", noise)
    with pytest.raises(UserError, match=r"No backend takes this call.*sdpa_math: it was set aside"):
        sampling.step()


@pytest.mark.parametrize("wrap", [lambda out: out, lambda out: (None, {"samples": [out]}, torch.arange(3))])
@pytest.mark.parametrize("bad_pass", [1, 3])
def test_nan_after_the_last_call_is_told_with_its_place(wrap, bad_pass, device):
    said, call = [], normal_call(device)
    with GuardedRun(lambda *message: said.append(message), subject="the VAE", advice="Try fp32.") as run:
        for number in (1, 2, 3):
            factor = torch.inf if number >= bad_pass else 1
            run.evaluate(lambda factor=factor: wrap(attend(Request("sdpa"), call) * factor), device)
    [(message, backend)] = said
    assert f"pass {bad_pass} of the VAE, after the last attention call" in message
    assert (message.endswith("Try fp32."), backend, run.redone, run.notes) == (True, None, 0, [message])


@pytest.mark.parametrize(("layer", "place"), [(0, "before the first attention call"), (2, "calls 2 and 3")])
def test_nan_before_a_call_is_told_with_its_place(layer, place):
    call, run = normal_call(), GuardedRun()
    bad = call._replace(value=call.value * torch.nan)
    for calls in ([call] * 4, [call] * layer + [bad] * (4 - layer)):
        run.evaluate(lambda calls=calls: [attend(Request("sdpa"), each) for each in calls], CPU)
    [note] = run.notes
    assert "pass 2 of the model" in note
    assert place in note


@pytest.mark.parametrize("growth", [0, 1])
def test_outside_a_run_wrong_values_are_caught_within_a_count_of_calls(growth, tap):
    launches, whole = tap("sdpa_flash"), normal_call(shape=(1, 1, 4, 64), keys=512)

    def is_right(keys):
        call = whole._replace(key=whole.key[:, :, :keys], value=whole.value[:, :, :keys])
        return relative_error(attention(*call.tensors, backend="sdpa_flash"), right_output(call)) < 0.002

    assert is_right(300)
    launches.fault = zeros
    results = [is_right(300 + growth * number) for number in range(dispatch.CHECK_EVERY + 5)]
    assert all(results[dispatch.CHECK_EVERY - 1 :])


@pytest.mark.parametrize("backend", ["sdpa_flash", "fa2_triton"])
def test_a_request_that_waits_never_gets_nan(backend, device, tap):
    launches, call = tap(backend), normal_call(device, (1, 1, 16, 64))
    for launches.fault in (None, None, one_nan, one_nan):
        assert relative_error(attend(Request(backend, waits=True), call), right_output(call)) < 0.002
    assert {row["cause"] for row in status.set_aside(device)} == {"overflow"}


@pytest.mark.parametrize("backend", ["fa2_triton", "sdpa"])
@pytest.mark.parametrize("from_step", [0, 1])
def test_bad_inputs_are_not_blamed_on_attention(backend, from_step, device):
    sampling = Sampling(Request(backend), device)
    for step in range(4):
        if step == from_step:
            sampling.call.value[0, 0, 0, 0] = torch.nan
        sampling.step()
    [(message, blamed)] = sampling.messages
    assert "attention is not the cause" in message
    assert blamed is None
    assert sampling.passes == 5
    assert status.set_aside(device) == []


def test_bad_inputs_prove_nothing(tap):
    call = normal_call()
    attention(call.query, call.key, call.value * torch.nan, backend="sdpa_flash")
    tap("sdpa_flash", zeros)
    assert relative_error(attention(*call[:3], backend="sdpa_flash"), right_output(call)) < 0.002


def test_nan_in_masked_keys_is_no_alarm(device):
    mask = (torch.arange(48, device=device) < 40).expand(1, 1, 48, 48).clone()
    mask[:, :, 0] = False
    call = normal_call(device, mask=mask)
    expected = right_output(call)
    call.key[:, :, 40:] = call.value[:, :, 40:] = torch.nan
    run = GuardedRun()
    for _ in range(4):
        assert relative_error(run.evaluate(lambda: attend(Request("fa2_triton"), call), device), expected) < 0.002
    assert (run.redone, run.notes) == (0, [])


@pytest.mark.parametrize("fault", [raises, noise])
def test_a_bad_tile_costs_one_rung(fault, device, tap, logged):
    call = normal_call(device)
    first, second = BACKENDS["fa2_triton"].tiles(call)[:2]
    launches = tap("fa2_triton", lambda out, tile: fault(out, tile) if tile == first else out)
    for _ in range(2):
        assert relative_error(attention(*call[:3], backend="fa2_triton", strict=True), right_output(call)) < 0.002
    assert launches.tiles == [first] * (1 if fault is raises else 2) + [second, second]
    [message] = logged()
    assert f"tile {first}" in message
    assert f"goes on with the tile {second}" in message


def test_a_hand_set_tile_goes_first_and_stays_under_the_guard(device, tap):
    tile, call = Tile(16, 16, 1, 1), normal_call(device)
    launches = tap("fa2_triton")
    attend(Request("fa2_triton", tile=tile), call)
    status.forget()
    launches.fault = lambda out, used: zeros(out, used) if used == tile else out
    assert relative_error(attend(Request("fa2_triton", tile=tile), call), right_output(call)) < 0.002
    assert launches.tiles == [tile, tile, tile, BACKENDS["fa2_triton"].tiles(call)[0]]
    with pytest.raises(Refused, match=r"returned zeros.*16x16"):
        attend(Request("fa2_triton", strict=True, tile=tile), call)


@pytest.mark.parametrize("backend", ["sdpa", "sage_triton_32x16"])
def test_a_hand_set_tile_is_not_dropped_in_silence(backend, device, logged):
    attend(Request(backend, tile=Tile(16, 16, 1, 1)), normal_call(device))
    assert logged() == [f"Attention Pack: {backend} has no use for the hand-set tile."]


def test_strict_stops_with_the_cause(tap, logged):
    tap("sdpa_flash", noise)
    with pytest.raises(Refused, match=r"sdpa_flash.*wrong values"):
        attention(*normal_call()[:3], backend="sdpa_flash", strict=True)
    attention(*normal_call()[:3], backend="sdpa")
    assert logged() == []


@pytest.mark.parametrize("spoil", [lambda out, _: out[:, :1], lambda out, _: out.float(), lambda out, _: (out, None)])
def test_a_result_of_the_wrong_form_is_caught(spoil, tap):
    tap("sdpa_flash", spoil)
    call = normal_call()
    assert relative_error(attention(*call[:3], backend="sdpa_flash"), right_output(call)) < 0.002
    assert "wrong shape or dtype" in status.set_aside(CPU)[0]["message"]


class InterruptProcessingException(Exception):
    pass


@pytest.mark.parametrize("first_use", [True, False])
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("HIP error: out of memory"),
        InterruptProcessingException(),
        KeyboardInterrupt(),
    ],
)
def test_out_of_memory_and_interrupts_pass_through_and_blame_nobody(error, first_use, tap):
    def fail(out, tile):
        raise error

    launches, sampling = tap("sdpa_flash"), Sampling(Request("sdpa_flash"))
    if not first_use:
        sampling.step()
    launches.fault = fail
    with pytest.raises(type(error)):
        sampling.step()
    launches.fault = None
    status.forget()
    assert sampling.step() < 0.002
    assert (set(sampling.run.calls), sampling.messages) == ({"sdpa_flash"}, [])


def test_a_lost_gpu_is_remembered(tap, monkeypatch):
    def lose_the_gpu(out, tile):
        monkeypatch.setattr(checked_launch, "settle", lambda device: raises(None, None))
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    tap("sdpa_flash", lose_the_gpu)
    with pytest.raises(RuntimeError, match=r"sdpa_flash left the GPU unusable.*Restart"):
        attention(*normal_call()[:3], backend="sdpa_flash")
    status.forget()
    assert [(row["backend"], row["cause"]) for row in status.set_aside(CPU)] == [("sdpa_flash", "crashed")]


def test_a_host_that_overflows_is_passed_over():
    host = Host("attention_split", lambda call: one_nan(right_output(call).half(), None))
    sampling = Sampling(Request("flash_ck"), call=normal_call(host=host))
    assert sampling.step() < 0.002
    assert sampling.run.calls == {"sdpa": LAYERS}


def test_threads_of_one_run_have_flags_of_their_own(tap):
    tap("sdpa_flash")
    sampling, both_inside = Sampling(Request("sdpa_flash")), threading.Barrier(2, timeout=60)
    watches = []

    def forward():
        both_inside.wait()
        watches.append(watch.current.watch)
        return sampling.forward()

    threads = [threading.Thread(target=sampling.run.evaluate, args=(forward, CPU)) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(set(watches)) == 2
    assert sampling.run.calls == {"sdpa_flash": 2 * LAYERS}


@pytest.mark.parametrize("fault", [None, raises, zeros])
@pytest.mark.parametrize("backend", ["sdpa_flash", "auto", "flash_ck"])
def test_no_input_outlives_its_call(backend, fault, tap):
    tap("sdpa_flash", fault).calls = type("Nothing", (), {"append": staticmethod(id)})
    gc.disable()
    try:
        call = normal_call()
        alive = weakref.ref(call.query)
        GuardedRun().evaluate(lambda call=call: [attend(Request(backend), call) for _ in range(2)], CPU)
        del call
        assert alive() is None
    finally:
        gc.enable()


def test_a_thousand_runs_at_changing_sizes_leak_nothing(device, monkeypatch):
    monkeypatch.setattr(checked_call, "MAX_PLANS", 8)  # Small caches leave a leak nothing to hide behind.
    monkeypatch.setattr(replay, "MOST_RECORDINGS", 8)
    # On a GPU the fallback may be cuDNN, which would build a graph for each size.
    backends = ["fa2_triton"] if device.type == "cuda" else ["sdpa_flash", "flash_ck"]
    whole = normal_call(device, (1, 1, 128, 64))

    def run_at(number):
        query, key = whole.query[:, :, : 65 + number % 61], whole.key[:, :, : 65 + number // 61]
        call = whole._replace(query=query, key=key, value=key)
        GuardedRun().evaluate(lambda: [attend(Request(name), call) for name in backends], device)

    def held():
        gc.collect()
        return torch.cuda.memory_allocated() if device.type == "cuda" else 0, tracemalloc.get_traced_memory()[0]

    for number in range(20):
        run_at(number)
    tracemalloc.start()
    try:
        gpu_before, _ = held()
        for number in range(20, 1020):
            run_at(number)
        gpu_after, python_after = held()
    finally:
        tracemalloc.stop()
    assert gpu_after == gpu_before
    assert python_after < 150_000


@pytest.mark.gpu
def test_a_tile_that_is_really_too_large_steps_down(device, tap, logged):
    launches, call, tile = tap("fa2_triton"), normal_call(device, (1, 2, 1024, 128)), Tile(64, 128, 4, 8)
    assert relative_error(attend(Request("fa2_triton", tile=tile), call), right_output(call)) < 0.002
    assert launches.tiles == [tile, BACKENDS["fa2_triton"].tiles(call)[0]]
    [message] = logged()
    assert "OutOfResources" in message


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["huge v", "fp16 flat scores, v near 3000"])
def test_sageattention_really_overflows_in_mid_run(name, device):
    if BACKENDS["sageattention"].why_unavailable(device) or not BACKENDS["sageattention"].is_version_1:
        pytest.skip("needs sageattention 1")
    said, hard = (
        [],
        normal_call()._replace(**dict(zip(("query", "key", "value"), hard_input(name, device), strict=True))),
    )
    run = GuardedRun(lambda *message: said.append(message))
    run.evaluate(lambda: attend(Request("sageattention"), hard._replace(value=hard.key)), device)
    assert (run.calls, said) == ({"sageattention": 1}, [])
    out = run.evaluate(lambda: attend(Request("sageattention"), hard), device)
    assert relative_error(out, right_output(hard)) < 0.005
    assert run.redone == 1
    [note] = run.notes
    assert note.startswith("sageattention gets some of these calls wrong")
    assert (said, status.set_aside(device)) == ([], [])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["sdpa_flash", "sdpa"])
def test_an_outside_backends_long_launch_is_split(backend, device, tap, monkeypatch):
    monkeypatch.setattr(plan, "flops_per_launch", lambda gpu: 4 * 64 * 100 * 256)
    launches, call = tap(backend), normal_call(device, (2, 2, 256, 64))
    assert relative_error(attention(*call[:3], backend=backend, strict=True), right_output(call)) < 0.002
    assert [piece.query.shape[:3] for piece in launches.calls] == [(1, 1, 96), (1, 1, 96), (1, 1, 64)] * 4
