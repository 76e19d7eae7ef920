"""The sparse kernels, called directly. On a GPU the same tests run on longer inputs, with the shipped tile."""

import pytest
import torch

from attention_pack.kernels.configs import tile_choice
from attention_pack.kernels.configs.tile import Tile
from attention_pack.kernels.sparse import forward as sparse
from attention_pack.kernels.sparse import measuring
from attention_pack.system.gpu import detect
from support.hard_inputs import reference, relative_error
from support.kernel_calls import normal
from support.sparse_inputs import TILE, clustered, in_ring_order, run_sparse, small_objects

pytestmark = pytest.mark.slow
with_either_values = pytest.mark.parametrize(
    "run", [None, Tile(64, 64, 4, 2, int8_values=True)], indirect=True, ids=["shipped", "int8"]
)


@pytest.fixture
def run(request, device):
    tile = tile_choice.ladder(detect(device).family, "sparse", 128)[0] if device.type == "cuda" else TILE
    tile = getattr(request, "param", None) or tile
    return lambda *inputs, **options: run_sparse(*inputs, **{"tile": tile, **options})


@pytest.fixture
def times(device):
    return 16 if device.type == "cuda" else 1


def test_a_fraction_of_the_blocks_gives_nearly_the_whole_result(run, device, times):
    inputs = clustered(200 * times, 500 * times + 1, device=device)
    kept = [tensor.clone() for tensor in inputs]
    result = run(*inputs, density=0.375)
    assert result.pattern.kept.item() == round(0.375 * -(-inputs[1].shape[2] // 64))
    assert relative_error(result.out, reference(*inputs)) < 0.04
    assert all(map(torch.equal, inputs, kept))
    for order in result.pattern[:2]:
        assert torch.equal(order.flatten().sort().values.cpu(), torch.arange(order.numel(), dtype=torch.int32))
    assert torch.equal(run(*inputs, density=0.375, pattern=result.pattern).out, result.out)


@pytest.mark.parametrize(
    ("size", "dtype", "tile"),
    [(20, torch.bfloat16, {}), (80, torch.float16, {"tile": Tile(64, 32, 4, 1, transposed_v=True)})],
)
def test_batches_of_grouped_heads_at_full_density_are_dense_attention(run, device, size, dtype, tile):
    inputs = normal(device, 40, 100, size, batches=2, heads=2, key_heads=1, dtype=dtype)
    out = run(*inputs, density=1.0, **tile).out
    assert out.dtype == dtype
    assert relative_error(out, reference(*inputs, enable_gqa=True)) < 0.02


@with_either_values
def test_max_error_is_kept_and_measured_and_a_head_without_structure_runs_dense(run, device, times):
    q, k, v = clustered(64 * times, 640 * times, heads=2, device=device)
    q[:, 1:], k[:, 1:], v[:, 1:] = normal(device, q.shape[2], k.shape[2], 32, heads=1)
    result = run(q, k, v, max_error=0.05)
    errors = [relative_error(result.out[:, head], reference(q, k, v)[:, head]) for head in range(2)]
    structured, unstructured = result.pattern.kept.flatten().tolist()
    assert structured <= 6 * times
    assert unstructured == 10 * times
    assert errors[0] < 0.05 * 1.25
    assert errors[1] < 0.02
    assert result.errors.flatten()[0].item() == pytest.approx(errors[0], rel=0.25, abs=0.002)


@pytest.mark.parametrize("kind", ["boolean", "bias"])
@with_either_values
def test_key_masks_count_and_hidden_keys_may_hold_anything(run, device, times, kind):
    q, k, v = clustered(130 * times, 520 * times, dtype=torch.bfloat16, device=device)
    generator = torch.Generator().manual_seed(1)
    keep = (torch.rand(1, 1, 1, k.shape[2], generator=generator) > 0.3).to(device)
    bias = 2 * torch.randn(keep.shape, generator=generator).to(device)
    mask = keep if kind == "boolean" else bias.masked_fill(~keep, -torch.inf)
    expected = reference(q, k, v, mask)
    k, v = (tensor.masked_fill(~keep.mT, torch.nan) for tensor in (k, v))
    assert relative_error(run(q, k, v, mask, density=0.45).out, expected) < 0.05


def test_with_every_key_hidden_the_result_is_zero(run, device):
    inputs = normal(device, 20, 130, 32, heads=1)
    assert not run(*inputs, torch.zeros(1, 1, 1, 130, dtype=torch.bool, device=device), density=0.4).out.any()


@pytest.mark.parametrize("setting", [{"density": 0.1}, {"max_error": 0.17}], ids=str)
def test_a_small_object_is_not_lost_in_the_average(run, device, times, setting):
    """Two queries depend on one key. Its block's mean hides it, and lies far from them."""
    q, k, v = clustered(128 * times, 768 * times, noise=0.1, device=device)
    rows, odd = [5, 90], torch.linalg.svd(k[0, 0].float().cpu(), full_matrices=False).Vh[-1].to(q)
    q[0, 0, rows] = 0.6 * q[0, 0, 5] + 12 * odd
    k[0, 0, 7] = -q[0, 0, 5] + 26 * odd
    v[0, 0, 7] = 5
    expected = reference(q, k, v)[:, :, rows]
    assert expected.mean() > 4.9
    assert relative_error(run(q, k, v, **setting).out[:, :, rows], expected) < 0.02


@pytest.mark.parametrize(("objects", "setting"), [(8, {"max_error": 0.17}), (100, {"density": 0.1})])
def test_objects_that_are_unlike_each_other_all_survive(run, device, times, objects, setting):
    """Each is one key that one query depends on. They share blocks, and outnumber the blocks that are kept."""
    q, k, v = small_objects(objects, 128 * times, 512 * times, device)
    expected = reference(q, k, v)[0, 0, :objects]
    assert relative_error(expected, v[0, 0, :objects]) < 0.05
    result = run(q, k, v, **setting)
    assert ((result.out[0, 0, :objects] - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.1
    assert result.pattern.kept.item() <= 2 * times


def test_objects_survive_beside_a_long_and_varied_prompt(run, device):
    q, k, v = small_objects(8, 64, 512, device)
    prompt = 2 * normal(device, 1, 256, 128, heads=1)[1]
    k, v = (torch.cat([prompt, x], 2) for x in (k, v))
    out, expected = run(q, k, v, density=0.1, exact_keys=((0, 256),)).out[0, 0, :8], reference(q, k, v)[0, 0, :8]
    assert ((out - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.1


def test_a_pattern_from_other_tokens_is_mended_head_by_head(run, device):
    """The first head's pattern is right, the second's has too few blocks, and the third's groups nothing."""
    q, k, v = in_ring_order(*clustered(256, 1024, nats=20, device=device))
    q, k, v = (tensor.expand(-1, 3, -1, -1) for tensor in (q[:, :, :64], k, v))
    queries, keys = (torch.arange(x.shape[2], dtype=torch.int32, device=device).repeat(1, 3, 1) for x in (q, k))
    keys[:, 2] = torch.randperm(k.shape[2], generator=torch.Generator().manual_seed(0))
    stale = sparse.Pattern(queries, keys, keys.new_tensor([[[8, 3, 3]]]))

    def errors(out):
        return [relative_error(out[:, head], reference(q, k, v)[:, head]) for head in range(3)]

    unmended = run(q, k, v, pattern=stale, density=0.5)
    before = errors(unmended.out)
    assert unmended.errors.flatten().tolist() == pytest.approx(before, rel=0.1, abs=0.01)
    max_error = before[1] / 1.3
    assert before[0] < max_error < before[2]

    result = run(q, k, v, pattern=stale, max_error=max_error)
    assert max(errors(result.out)) < max_error
    assert result.errors.flatten().tolist() == pytest.approx(errors(result.out), rel=0.1, abs=0.01)
    assert torch.equal(result.out[:, 0], unmended.out[:, 0])
    same, raised, _ = result.pattern.kept.flatten().tolist()
    assert same == 8
    assert 3 < raised < 10
    assert result.findings[0, 0, 1, 1].item() == pytest.approx(raised / 16, abs=0.07)


def test_a_head_that_more_blocks_do_not_mend_gets_them_all(run, device, monkeypatch):
    """In flat attention the error falls slowly with the density."""
    monkeypatch.setattr(measuring, "MOST_DENSITY", 0.9)
    q, k, v = normal(device, 64, 1024, 32, heads=1)
    orders = (torch.arange(x.shape[2], dtype=torch.int32, device=device)[None, None] for x in (q, k))
    pattern = sparse.Pattern(*orders, kept=q.new_ones((1, 1, 1), dtype=torch.int32))
    max_error = run(q, k, v, pattern=pattern, density=0.5).errors.item() / 1.2
    result = run(q, k, v, pattern=pattern, max_error=max_error)
    assert relative_error(result.out, reference(q, k, v)) < 0.02
    assert result.findings.flatten().tolist() == [0, 1]
    assert 2 < result.pattern.kept.item() < 16


def test_a_pattern_serves_under_another_mask(run, device, times):
    q, k, v = clustered(64 * times, 640 * times, device=device)
    early = (torch.arange(k.shape[2], device=device) < k.shape[2] // 2).view(1, 1, 1, -1)
    out = run(q, k, v, ~early, pattern=run(q, k, v, early).pattern).out
    assert relative_error(out, reference(q, k, v, ~early)) < 0.1 * 1.25


def test_marked_keys_and_queries_stay_exact(run, device):
    q, k, v = normal(device, 130, 330, 32, heads=1)
    marked = torch.zeros(330, dtype=torch.bool, device=device)
    marked[10:40] = marked[300:] = True
    values = v * marked[:, None]
    result = run(q, k, values, density=0.01, exact_keys=((10, 40), (300, 330)))
    assert result.pattern.kept.item() == 2
    # The other keys have no values, so their estimated weight can change only a row's length.
    assert torch.cosine_similarity(result.out.double(), reference(q, k, values).double(), 3).min() > 0.999
    out, expected = run(q, k, v, density=0.01, dense_queries=((100, 120),)).out, reference(q, k, v)
    assert relative_error(out[:, :, 100:120], expected[:, :, 100:120]) < 0.02
    assert relative_error(out, expected) > 0.2


@with_either_values
def test_peaks_far_above_their_estimate_and_nan_are_noticed(run, device):
    q, k, v = normal(device, 20, 200, 32, heads=1, dtype=torch.bfloat16)
    flag = torch.zeros(1, dtype=torch.int32, device=device)
    k[0, 0, :20], q = 6 * q[0, 0], 6 * q
    orders = (torch.arange(count, dtype=torch.int32, device=device)[None, None] for count in (20, 200))
    pattern = sparse.Pattern(*orders, kept=flag.new_full((1, 1, 1), 3))
    assert relative_error(run(q, k, v, pattern=pattern, overflow=flag, density=0.75).out, reference(q, k, v)) < 0.02
    assert not flag
    v[0, 0, 150, 3] = torch.nan
    run(q, k, v, pattern=pattern, overflow=flag, density=0.75)
    assert flag


def test_queries_take_turns_when_a_table_would_pass_its_bound(run, device, monkeypatch):
    monkeypatch.setattr(sparse, "MOST_TABLE_BYTES", 2 * 64 * sparse.BYTES_PER_CELL)
    inputs = clustered(190, 256, device=device)
    result = run(*inputs, density=0.75)
    assert result.pattern.kept.shape == (1, 2, 1)
    assert relative_error(result.out, reference(*inputs)) < 0.02


@pytest.mark.parametrize(("heads", "tokens"), [(12, 32_760), (40, 75_600), (56, 300_000), (1, 2_000_000)])
def test_turns_cover_the_call_once_with_bounded_tables(heads, tokens):
    x = torch.empty(1, heads, tokens, 128, dtype=torch.bfloat16, device="meta")
    turns = [(len(range(heads)[turn.heads]), len(turn.rows)) for turn in sparse._turns(x, x, x)]
    assert sum(count * rows for count, rows in turns) == heads * tokens
    assert max(count * rows for count, rows in turns) / 64 * tokens / 64 * 12 <= 1.01 * sparse.MOST_TABLE_BYTES


@pytest.mark.gpu
def test_nothing_waits_for_the_gpu_and_every_run_gives_the_same_bits(run, device):
    inputs = clustered(20_000, 20_000, 128, heads=3, dtype=torch.bfloat16, device=device)
    first = run(*inputs).out
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = run(*inputs).out
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, again)
