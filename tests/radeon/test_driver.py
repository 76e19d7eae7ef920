"""Launches through a stand-in for HIP's library, behind which the cards are emulated."""

import pytest
import torch
import triton

from attention_pack.attention_backends.plan import Request
from attention_pack.kernels.configs.tile import Tile
from attention_pack.kernels.configs.tile_choice import ladder
from attention_pack.kernels.launcher.compiler import CompileError
from attention_pack.system import packages
from support import radeon, radeon_driver
from support.calls import normal_call, right_output
from support.hard_inputs import relative_error
from support.small_kernels import BITS_OF_A_HALF

SHAPE, KEYS = (1, 1, 37, 64), 117
every_kernel = pytest.mark.parametrize("kernel", ["fa2", "sage", "sage_fp8"])


def small_call(seed=0, keys=KEYS, **fields):
    return normal_call(shape=SHAPE, keys=keys, seed=seed, **fields)


def assert_right(kernel, made, calls):
    for one, call in zip(made, calls, strict=True):
        assert relative_error(one.out, right_output(call)) < radeon.tolerance(kernel, torch.float16)
        assert not one.overflow


@every_kernel
@pytest.mark.parametrize("masked", [False, True])
def test_a_replay_uses_its_own_tensors_and_stream(compiling, kernel, masked):
    masks = [(torch.arange(KEYS) < kept).view(1, 1, 1, -1) if masked else None for kept in (100, 40)]
    calls = [small_call(seed, mask=mask) for seed, mask in enumerate(masks)]
    calls[0] = calls[0]._replace(value=calls[0].key)
    first, second = made = compiling(radeon_driver.make_calls, kernel, calls)
    assert_right(kernel, made, calls)
    assert (first.planned, second.planned, second.compiled) == (True, False, False)
    assert second.launches == [launch._replace(stream=1) for launch in first.launches]
    assert second.launches[-1].name == "attend"


@pytest.mark.parametrize("card", radeon_driver.CARDS[1:], ids=str)
def test_each_card_gets_its_own_code_and_streams(compiling, card):
    calls = [small_call(seed) for seed in range(3)]
    if card.arch == "gfx1030" and packages.release(triton.__version__) >= (3, 9):
        with pytest.raises(CompileError, match="private-triton"):
            compiling(radeon_driver.make_calls, "fa2", calls, card=card)
        return
    made = compiling(radeon_driver.make_calls, "fa2", calls, card=card)
    assert_right("fa2", made, calls)
    assert [one.launches[-1].stream for one in made] == [0, 1, 2]


def test_a_wide_head(compiling):
    calls = [normal_call(shape=(1, 1, 37, 384), keys=KEYS)]
    (one,) = made = compiling(radeon_driver.make_calls, "fa2", calls)
    assert_right("fa2", made, calls)
    assert [launch.name for launch in one.launches] == ["weigh_keys", "add_values"]


def test_a_refused_launch_raises_and_leaves_no_error_for_torch_to_find(compiling):
    message, left, out = compiling(radeon_driver.refused_launch)
    assert (message, left) == ("HIP error 400 in the launch of ramp: the emulated Radeon failed", 0)
    assert torch.equal(out, 2**40 + BITS_OF_A_HALF + 3 * torch.arange(70))


def test_a_replay_raises_its_own_flag(compiling):
    calls = [small_call(seed) for seed in range(3)]
    calls[1].value[0, 0, 5, 7] = torch.nan
    made = compiling(radeon_driver.make_calls, "fa2", calls)
    assert [(one.overflow, one.planned) for one in made[1:]] == [(True, False), (False, False)]
    assert not made[0].overflow


def test_a_new_length_starts_the_loaded_kernels(compiling):
    calls = [small_call(), small_call(keys=KEYS + 9)]
    made = compiling(radeon_driver.make_calls, "sage", calls)
    assert_right("sage", made, calls)
    assert (made[1].planned, made[1].compiled) == (True, False)


def test_a_call_that_needs_preparing_is_not_replayed_as_it_came(compiling):
    plain = small_call()
    shifted = torch.cat([plain.query.new_zeros(1), plain.query.flatten()])[1:]
    shifted = shifted.as_strided(SHAPE, plain.query.stride())  # Only its address differs from the plain one.
    calls = [plain, plain._replace(query=shifted), plain._replace(scale=-0.125), plain._replace(causal=True)] * 2
    made = compiling(radeon_driver.make_calls, "fa2", calls)
    assert_right("fa2", made, calls)
    assert [one.prepared for one in made[4:]] == [False, True, True, True]
    assert not any(one.planned for one in made[4:])


def test_a_storage_over_2_gb_gets_a_kernel_of_its_own(compiling):
    """The kernel for a smaller one has 32-bit addresses."""
    calls = [small_call()] * 3
    made = compiling(radeon_driver.make_calls, "fa2", calls, [2**20, 2**31, 2**31 - 1])
    assert_right("fa2", made, calls)
    small, large, just_under = (one.launches[-1].function for one in made)
    assert small == just_under != large


def test_the_guard_steps_down_from_a_tile_that_is_really_too_large(compiling, pack_home):
    call, request = normal_call(shape=(1, 1, 37, 128), keys=KEYS), Request("fa2_triton", tile=Tile(16, 128, 8, 3))
    [out], ran, _, [message] = compiling(radeon_driver.sample, request, [call], pack_home)
    assert relative_error(out, right_output(call)) < radeon.tolerance("fa2", torch.float16)
    assert ran == {"fa2_triton": 1}
    assert "OutOfResources" in message
    assert f"goes on with the tile {ladder('rdna4', 'fa2', 128)[0]}" in message


def test_the_guard_redoes_an_evaluation_in_which_sageattention_really_overflows(compiling, pack_home):
    plain = small_call(keys=128)
    calls = [plain, plain._replace(query=plain.query * 0.01, value=plain.value + 3000)]
    request = Request("sageattention")
    outs, ran, redone, [note] = compiling(radeon_driver.sample, request, calls, pack_home)
    assert relative_error(outs[0], right_output(plain)) < 0.02
    assert relative_error(outs[1], right_output(calls[1])) < 0.001
    assert (ran.pop("sageattention"), sum(ran.values()), redone) == (1, 1, 1)
    assert "sageattention gets some of these calls wrong" in note
