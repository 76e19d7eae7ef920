import itertools
from dataclasses import replace

import psutil
import pytest
import torch

from attention_pack.attention_backends.call import Call
from attention_pack.system.errors import UserError
from attention_pack.system.gpu import named
from attention_pack.tools.benchmark.measure import measure
from attention_pack.tools.harness import captures
from attention_pack.tools.harness.lineup import parse_backends
from attention_pack.tools.harness.session import NO_GPU_NOTE, Contender, Machine, Session
from attention_pack.tools.harness.shapes import NAMED_SHAPES, parse_shapes
from support.planted_faults import plant_fixture  # noqa: F401

SMALL = "1x2x24x40x64"


def run(shapes, backends, device="cpu", seconds=0.02, **options):
    return measure(parse_shapes([shapes]), parse_backends([backends]), seconds, device=device, **options)


def test_rows_hold_what_each_backend_really_did(plant):
    launches = plant({})
    shares = []
    backends = "fa2_triton sage_triton auto sdpa_math sdpa_cudnn sageattention_32x16"
    report = run("1x2x32x48x64 flux:pad25", backends, progress=lambda share, _: shares.append(share))

    given, padded = report.cases
    assert report.notes == [NO_GPU_NOTE]
    assert list(report.unavailable) == ["sdpa_cudnn"]
    assert not report.found_fault
    assert (padded.shape["queries"], padded.shape["key_padding"]) == (64, 0.25)
    assert padded.row("sageattention_32x16").status == "unsupported"
    for backend in ("sage_triton", "sageattention_32x16"):
        assert 5 * given.row("fa2_triton").error < given.row(backend).error < 0.03
    kernel = given.row("fa2_triton")
    assert 0 < kernel.error < 0.001
    assert kernel.tflops == pytest.approx(4 * 2 * 32 * 48 * 64 / kernel.seconds / 1e12)
    assert kernel.speedup == pytest.approx(given.row("sdpa").seconds / kernel.seconds)
    assert given.row("auto").ran == ["sdpa"]
    assert shares == sorted(shares)
    assert shares[-1] == 1

    first = next(launch for launch in launches() if launch.backend == "fa2_triton")
    assert first.tile == kernel.tile
    assert first.strides == [32 * 2 * 64, 64, 2 * 64, 1]  # tokens before heads, as ComfyUI has them


def test_backends_take_turns(plant):
    launches = plant({})
    run(SMALL, "sdpa_math", seconds=1.0)
    turns = [backend for backend, _ in itertools.groupby(launch.backend for launch in launches())]
    assert turns.count("sdpa_math") >= 4


def test_a_bad_backend_costs_its_own_row_and_is_never_ranked(plant):
    faults = {
        "fa2_triton": ("zeros", "wrong", "returned zeros"),
        "sage_triton": ("nan", "wrong", "NaN"),
        "sage_triton_32x16": ("dies", "failed", "exit code 77"),
        "sage_triton_fp8": ("raises", "failed", "a planted failure"),
        "sdpa_flash": ("out of memory", "out of memory", "too little"),
        "sdpa_math": ("zeros", "wrong", "returned zeros"),
    }
    plant({backend: fault for backend, (fault, _, _) in faults.items()})
    report = run(SMALL, " ".join(faults))

    for backend, (_, status, words) in faults.items():
        row = report.cases[0].row(backend)
        assert (row.status, row.rank, row.seconds, row.speedup) == (status, None, None, None), row
        assert words in row.detail
    assert report.winner == "sdpa"
    assert report.found_fault


def test_auto_does_not_go_down_with_a_backend_that_crashed(plant):
    plant({"fa2_triton": "dies"})
    case = run(SMALL, "auto fa2_triton").cases[0]
    assert (case.row("fa2_triton").status, case.row("auto").status) == ("failed", "ok")


@pytest.mark.slow
def test_a_capture_is_judged_on_its_own_numbers(tmp_path):
    query, key, value = torch.randn(3, 1, 2, 32, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    captures.write(tmp_path / "large values.safetensors", Call(query, key, value * 1e5), "", 2**20)
    captures.write(tmp_path / "plain.safetensors", Call(query, key, value), "", 2**20)
    captures.write(tmp_path / "spoilt.safetensors", Call(query * torch.nan, key, value), "", 2**20)

    report = measure(captures.find(tmp_path), ["sdpa", "sage_triton", "sageattention_32x16"], 0.01, device="cpu")

    large, plain, spoilt = report.cases
    assert [case.row("sageattention_32x16").status for case in (large, plain)] == ["wrong", "ok"]  # Its V is fp16.
    assert large.row("sage_triton").status == "ok"
    assert "attention is not the cause" in spoilt.row("sage_triton").detail
    assert str(tmp_path) not in report.as_json()


def test_cancel_ends_a_hung_child(plant):
    launches = plant({"sdpa_math": "hangs"})

    def cancel_once_hung():
        if any(launch.backend == "sdpa_math" for launch in launches()):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(SMALL, "sdpa_math", checkpoint=cancel_once_hung)
    assert not psutil.pid_exists(launches()[-1].pid)


def test_what_cannot_fit_is_refused_before_anything_runs(plant):
    launches = plant({})
    with pytest.raises(UserError, match="1x8x9000x9000x64 cannot fit without a GPU"):
        run("flux 1x8x9000x9000x64", "all")
    assert launches() == []


def test_a_shape_must_fit_the_free_memory_with_its_output():
    wan = NAMED_SHAPES["wan-720p"]
    session = Session()
    session.machine = Machine("cuda:0", named("gfx1100"), {}, 4 * 40 * 75600 * 128 * 2, {}, {})
    assert session.fitted([wan]) == [wan]
    session.machine = replace(session.machine, free_bytes=session.machine.free_bytes - 1)
    with pytest.raises(UserError, match=r"wan-720p cannot fit: .* take 2\.88 GB"):
        session.fitted([wan])


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), 61])
def test_a_senseless_duration_is_refused(seconds):
    with pytest.raises(UserError, match="seconds per backend"):
        run(SMALL, "all", seconds=seconds)


@pytest.mark.gpu
def test_on_the_gpu_memory_is_measured_and_oversize_refused():
    shape = NAMED_SHAPES["sdxl"]
    with Session() as session:
        peak = session.examine(shape, Contender("fa2_triton"), 120)["peak_bytes"] / shape.query_bytes
        assert 0 <= peak - (2 if session.machine.gpu.halves_fp32_sums else 1) <= 0.05  # A GeForce copies V.
        with pytest.raises(UserError, match="cannot fit: Q, K, V"):
            session.fitted(parse_shapes(["60000x1000x100x100x128"]))
