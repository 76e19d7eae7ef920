"""`build-ck --kernels` on Composable Kernel's real source, and what it built on an emulated RX 9070."""

import pytest
import torch

from attention_pack.kernels.configs.tile_choice import ladder
from attention_pack.tools.flash_build.kernels.check import WrongKernel
from support import composable_kernel as ck
from support import radeon
from support.calls import normal_call, right_output
from support.hard_inputs import relative_error

pytestmark = pytest.mark.slow
FP16, BF16 = torch.float16, torch.bfloat16
PEAK_TFLOPS, WMMA_CYCLES, REPORTED_TFLOPS = 195, 16, 107.7  # of an RX 9070 XT in fp16, at head size 128


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Each dtype and each head size once."""
    return ck.build(tmp_path_factory.mktemp("composable kernel"), "fp16-128,bf16-64")


def assert_right(out, call):
    assert out.shape == call.out_shape
    assert relative_error(out, right_output(call)) < radeon.tolerance("fa2", call.query.dtype)


def assert_right_lse(lse, call):
    key = call.key.double().repeat_interleave(call.query.shape[1] // call.key.shape[1], 1)
    scores = call.query.double() @ key.mT * call.softmax_scale
    torch.testing.assert_close(lse.double(), scores.logsumexp(-1), rtol=0, atol=1e-4)


def test_the_build_shows_its_progress_and_says_that_nothing_ran(built):
    assert "4/4" in built.progress
    assert built.result["error"] is None
    assert "No gfx1201 is here" in built.result["message"]


@pytest.mark.parametrize(
    ("dtype", "shape", "keys", "key_heads", "scale"),
    [
        (FP16, (1, 2, 70, 128), 77, 2, None),
        (FP16, (2, 2, 64, 128), 128, 1, 0.2),
        (FP16, (1, 1, 1, 80), 64, 1, None),
        (BF16, (2, 4, 33, 64), 130, 2, None),
        (BF16, (1, 2, 128, 64), 64, 2, -0.1),
        (BF16, (1, 2, 64, 40), 1, 2, None),
    ],
)
def test_output_and_log_sum_exp_match_float64(compiling, built, dtype, shape, keys, key_heads, scale):
    call = normal_call(shape=shape, keys=keys, key_heads=key_heads, dtype=dtype, scale=scale)
    options = {"scale": scale, "enable_gqa": True, "return_lse": True, "stream": 7}
    (out, lse), launches = compiling(ck.attention, built, *call.tensors, **options)
    assert_right(out, call)
    assert_right_lse(lse, call)
    assert [("FmhaFwdKernel" in launch.name, launch.stream) for launch in launches] == [(True, 7)]


def test_only_whole_tiles_take_the_kernel_without_masking(compiling, built):
    def kernel(queries, keys):
        call = normal_call(shape=(1, 1, queries, 64), keys=keys, dtype=BF16)
        out, (launch,) = compiling(ck.attention, built, *call.tensors)
        assert_right(out, call)
        return launch.function

    assert kernel(64, 63) == kernel(63, 64) != kernel(64, 64)


def test_keys_past_the_cache_are_taken_a_head_at_a_time(compiling, built):
    call = normal_call(shape=(2, 6, 20, 64), keys=30, key_heads=3, dtype=BF16)
    out, lse, grids = compiling(ck.attention_past_the_cache, built, call)
    assert_right(out, call)
    assert_right_lse(lse, call)
    assert [list(grid.items()) for grid in grids] == [[("heads", 2), ("tiles", 1), ("batches", 3)]] * 2


def test_any_strides(compiling, built):
    fused = torch.randn(2, 50, 3, 2, 64).to(BF16)
    query, key, value = fused.permute(2, 0, 3, 1, 4)
    shifted = torch.randn(2 * 2 * 50 * 64 + 1).to(BF16)[1:].view(2, 2, 50, 64)
    for tensors in [(query, key[:1].expand_as(key), value), (query.mT.contiguous().mT, shifted, value[..., :24])]:
        out, _ = compiling(ck.attention, built, *tensors)
        assert_right(out, normal_call()._replace(**dict(zip(("query", "key", "value"), tensors, strict=True))))


@pytest.mark.parametrize(("axis", "launch_count"), [(0, 2), (1, 1), (2, 1)])
def test_offsets_past_32_bits(compiling, built, axis, launch_count):
    call = normal_call(shape=(2, 2, 20, 64), dtype=BF16)
    out, launches = compiling(ck.attention_far_apart, built, call, axis)
    assert_right(out, call)
    assert len(launches) == launch_count


@pytest.mark.parametrize(("most_groups", "most_pairs", "launch_count"), [(2, None, 2), (100, 16 * 40, 6)])
def test_a_call_past_the_grids_or_the_watchdogs_limit_is_cut_up(
    compiling, built, most_groups, most_pairs, launch_count
):
    call = normal_call(shape=(3, 1, 30, 64), keys=40, dtype=BF16)
    out, launches = compiling(ck.attention_within_limits, built, call, most_groups, most_pairs)
    assert_right(out, call)
    assert len(launches) == launch_count


@pytest.mark.parametrize(
    ("call", "options", "reason"),
    [
        (normal_call(), {}, "its fp16-64 kernels are not built.*build-ck --kernels"),
        (normal_call(dtype=BF16), {"is_causal": True}, "no causal attention"),
        (normal_call(shape=(1, 1, 8, 160)), {}, "head sizes up to 128"),
    ],
)
def test_what_they_do_not_take_is_refused(compiling, built, call, options, reason):
    with pytest.raises(ValueError, match=reason):
        compiling(ck.attention, built, *call.tensors, **options)


def test_the_guard_catches_a_wrong_launch(compiling, built):
    call = normal_call(shape=(1, 1, 48, 64), dtype=BF16)
    out, set_aside = compiling(ck.attention_with_a_fault, built, call)
    assert_right(out, call)
    assert [(row["backend"], row["cause"]) for row in set_aside] == [("flash_ck", "wrong")]


def test_they_run_in_autos_race(compiling, built):
    call = normal_call(shape=(1, 1, 16, 64), dtype=BF16)
    contends, ranking = compiling(ck.race_against_sdpa, built, call)
    assert (contends, sorted(ranking)) == (True, ["flash_ck", "sdpa"])


def test_the_benchmark_measures_them(compiling, built):
    left_out, trial = compiling(ck.benchmarks_trial, built)
    assert ("flash_ck" in left_out, trial.get("ran")) == (False, ["flash_ck"]), trial
    assert 0 < trial["error"] < radeon.tolerance("fa2", BF16)


def test_the_doctor_proves_them(compiling, built):
    proof = compiling(ck.doctors_proof, built)
    assert proof["status"] == "works"
    assert "Composable Kernel for gfx1201" in proof["detail"]


def test_the_builds_check_passes_them_and_fails_a_wrong_layout(compiling, built):
    assert 0 < compiling(ck.builds_own_check, built, "bf16-64") < radeon.tolerance("fa2", BF16)
    with pytest.raises(WrongKernel, match="bf16-64 has a relative error"):
        compiling(ck.builds_own_check, built, "bf16-64", swapped=("k_ptr", "v_ptr"))


def ceiling(cost):
    """TFLOP/s on an RX 9070 XT if nothing overlaps, and every other instruction takes one cycle."""
    return PEAK_TFLOPS / (1 + cost.other / (WMMA_CYCLES * cost.matrix))


def test_fa2_tritons_hot_loop_issues_and_moves_no_more(compiling, built):
    """`pytest -s` prints the docs' figures."""
    theirs = compiling(ck.loop_cost, built, FP16, 128)
    ours, sharp = (
        compiling(radeon.loop_cost, "gfx1201", "fa2", ladder("rdna4", "fa2", 128)[0], 128, FP16, sharp)
        for sharp in (False, True)
    )
    for name, cost in {"Composable Kernel": theirs, "fa2_triton": ours, "with sharp scores": sharp}.items():
        print(f"\n{name}: {cost}, at most {ceiling(cost):.0f} TFLOP/s")
    assert 0.8 * ceiling(theirs) < REPORTED_TFLOPS < ceiling(theirs)
    assert theirs.multiply_adds == ours.multiply_adds == 2 * 128 * radeon.PAIRS
    for counted in ("other", "global_bytes", "shared_bytes", "bank_cycles"):
        assert max(getattr(ours, counted), getattr(sharp, counted)) <= getattr(theirs, counted)
