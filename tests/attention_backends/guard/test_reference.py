"""The sampled reference tells garbage from rounding."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_pack.attention_backends.backend import TOLERANCES
from attention_pack.attention_backends.call import Call
from attention_pack.attention_backends.function import unguarded
from attention_pack.attention_backends.guard import reference as reference_module
from attention_pack.attention_backends.guard.reference import Reference
from attention_pack.attention_backends.registry import BACKENDS
from support.calls import noise, normal_call, right_output
from support.hard_inputs import HARD_INPUTS, hard_input


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_the_right_output_passes_and_garbage_does_not(data):
    batches, key_heads, group = (data.draw(st.integers(1, 3)) for _ in range(3))
    queries, keys = data.draw(st.integers(1, 90)), data.draw(st.integers(2, 90))
    call = normal_call("cpu", (batches, key_heads * group, queries, 32), keys, key_heads, torch.float32)
    sizes = [data.draw(st.sampled_from([1, size])) for size in (batches, key_heads * group, queries)]
    bias = torch.randn(*sizes, keys, generator=torch.Generator().manual_seed(0)).index_fill_(3, torch.tensor(0), 1)
    mask = data.draw(st.sampled_from([None, bias, bias > 0]))
    call = call._replace(mask=mask, causal=data.draw(st.booleans()), scale=data.draw(st.sampled_from([None, 0.5])))
    reference, right = Reference(call, data.draw(st.integers(0, 1000))), right_output(call).float()
    assert reference.error(right) < 1e-5
    assert reference.allows(reference.error(right * 1.01), TOLERANCES["full"])
    for garbage in (right * 0, noise(right, None), -right):
        assert not reference.allows(reference.error(garbage), TOLERANCES["fp8"])


def test_long_keys_are_read_in_steps(monkeypatch):
    monkeypatch.setattr(reference_module, "KEYS_PER_STEP", 20)
    call = normal_call(keys=70)
    assert Reference(call).error(right_output(call).float()) < 1e-5


@pytest.mark.parametrize("queries", [1, 17, 100, 1000])
def test_the_last_row_of_the_last_head_is_always_looked_at(queries):
    call = normal_call(shape=(2, 3, queries, 16), keys=8)
    out = right_output(call).float()
    out[-1, -1, -1] += 100
    assert all(Reference(call, turn).error(out) > 1 for turn in range(8))


@pytest.mark.parametrize(("heads", "key_heads"), [(12, 12), (12, 3), (12, 1), (20, 20)])
@pytest.mark.parametrize("keys_per_group", [1, 100, 10**6])
def test_every_head_is_looked_at_however_they_are_grouped(heads, key_heads, keys_per_group, monkeypatch):
    monkeypatch.setattr(reference_module, "KEYS_PER_GROUP", keys_per_group)
    call = normal_call(shape=(1, heads, 20, 16), key_heads=key_heads)
    shares = torch.linspace(0.1, 0.9, heads)
    errors = Reference(call, with_ends=False).errors(right_output(call).float() * (1 - shares.view(1, -1, 1, 1)))
    torch.testing.assert_close(errors, shares, rtol=0.25, atol=0)


def test_it_leaves_the_random_state_alone():
    call, before = normal_call(), torch.get_rng_state()
    Reference(call, turn=5)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("factor", [0.0, 1e-7])
def test_values_too_small_to_judge_are_no_alarm(factor):
    call = normal_call()
    call = call._replace(value=call.value * factor)
    assert Reference(call).error(right_output(call).half()) < TOLERANCES["full"].usual


def assert_no_alarm(name, call):
    out, tolerance = unguarded.prepare(name, call).launch(call), BACKENDS[name].tolerance(call)
    for turn in range(8):
        reference = Reference(call, turn)
        assert reference.is_finite
        assert reference.allows(reference.error(out), tolerance), (turn, reference.error(out))


@pytest.mark.parametrize("backend", ["sage_triton", "sage_triton_fp8", "sage_triton_int8"])
@pytest.mark.parametrize("name", HARD_INPUTS)
@pytest.mark.slow
def test_no_false_alarm_on_the_hard_inputs(name, backend, device):
    if reason := BACKENDS[backend].why_unavailable(device):
        assert device.type == "cuda"
        pytest.skip(reason)
    shape = (1, 4, 2048, 128) if device.type == "cuda" else (1, 1, 128, 128)
    assert_no_alarm(backend, Call(*hard_input(name, device, shape)))


def test_no_false_alarm_where_int8_itself_is_coarse(device):
    query, key, value = hard_input("plain", device, (1, 1, 128, 128))
    call = Call(query * 8, key * 8, value)
    assert_no_alarm("sage_triton", call)
    assert not Reference(call).allows(1.0, TOLERANCES["int8"])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["comfy_kitchen", "sageattention", "sdpa_cudnn", "sdpa_flash", "fa2_triton"])
def test_no_false_alarm_from_the_other_backends(backend, device):
    overflowing = ("huge v", "fp16 flat scores, v near 3000", "77 keys") if backend == "sageattention" else ()
    if reason := BACKENDS[backend].why_unavailable(device):
        pytest.skip(reason)
    for name in HARD_INPUTS.keys() - overflowing:
        assert_no_alarm(backend, Call(*hard_input(name, device)))
