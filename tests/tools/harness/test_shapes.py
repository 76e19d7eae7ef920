import contextlib
import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from attention_pack.attention_backends.calls.bucket import masking_by_content
from attention_pack.attention_backends.names import BACKEND_NAMES
from attention_pack.system.errors import UserError
from attention_pack.tools.harness.inputs import call_for
from attention_pack.tools.harness.lineup import entrant, for_random_inputs, parse_backends
from attention_pack.tools.harness.shapes import NAMED_SHAPES, parse_shapes
from attention_pack.tools.harness.workload import MASKS, MOST_FLOPS


@pytest.mark.parametrize("text", ["1x24x4608x4608x128:bf16", " 1 × 24 × 4608 × 4608 × 128:BFloat16,", "'FLUX'\r\n"])
def test_ways_to_type_one_shape(text):
    assert [shape.sizes() for shape in parse_shapes([text])] == [NAMED_SHAPES["flux"].sizes()]


def test_options_change_a_named_shape():
    (shape,) = parse_shapes(["flux:fp16:pad25"])
    assert (shape.keys, shape.dtype, shape.key_padding, shape.masking) == (4608, "fp16", 0.25, "key mask")


def test_padding_hides_the_last_keys(device):
    mask = call_for(parse_shapes(["2x1x4x8x16:pad25"])[0], device).mask
    assert mask.tolist() == [[[[True] * 6 + [False] * 2]]] * 2


@pytest.mark.parametrize("option", MASKS)
def test_each_mask_is_filed_as_auto_files_it(device, option):
    (shape,) = parse_shapes([f"1x2x18x18x16:{option}"])
    call = call_for(shape, device)
    assert masking_by_content(call) == shape.masking == shape.sizes()["masking"]
    assert call_for(shape, torch.device("meta")).mask.shape == call.mask.shape


def test_each_half_of_the_image_sees_the_image_and_its_own_prompt(device):
    seen = call_for(parse_shapes(["1x1x18x18x16:regions"])[0], device).mask[0, 0].int().tolist()
    assert (seen[2], seen[17]) == ([1, 0] + [1] * 16, [0, 1] + [1] * 16)
    assert seen[0] == [1, 0] + [1] * 8 + [0] * 8


def test_a_peak_stands_as_high_as_asked(device):
    query, key, _ = call_for(parse_shapes(["1x1x512x512x128:fp32:peak100"])[0], device).tensors
    scores = (query @ key.mT)[0, 0] / 128**0.5
    assert (scores.diagonal().mean() - scores.diagonal(256).mean()).item() == pytest.approx(100, abs=8)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("fluxx", "Name one of sd15"),
        ("1x24x4608x128", "BATCHxHEADS"),
        ("1x0x4x4x4", "heads must be from 1"),
        ("flux:int8", "after a colon"),
        ("flux:pad10:keybias", "not both"),
        ("flux:pad100", "from 0 to 99"),
        ("1x100x9000000x9000000x128", "FLOPs"),
        (" ".join(f"1x1x{n}x1x8" for n in range(1, 70)), "at most 64"),
        ("x" * 5000, "4096 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_shape_is_explained(text, words):
    with pytest.raises(UserError, match=words):
        parse_shapes([text])


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["flux", "all", "x", ":", "pad", "0", "7", "9" * 30, "²", "-", " ", "fp16"])).map("".join)
)
def test_any_text_gives_shapes_or_a_clear_error(text):
    with contextlib.suppress(UserError):
        assert all(shape.flops > 0 for shape in parse_shapes([text]))


@settings(derandomize=True, deadline=None)
@given(
    st.tuples(*[st.integers(1, most) for most in (8, 64, 10**5, 10**5, 256)]),
    st.sampled_from(["x", "X", " × ", "*"]),
    st.sampled_from([None, "fp16", "bf16", "fp32"]),
    st.integers(0, 99),
)
def test_every_shape_within_the_limits_reads_as_it_was_typed(sizes, times, dtype, padding):
    text = ":".join(filter(None, [times.join(map(str, sizes)), dtype, padding and f"pad{padding}"]))
    assume(4 * math.prod(sizes) <= MOST_FLOPS)
    (shape,) = parse_shapes([text])
    assert (shape.batch, shape.heads, shape.queries, shape.keys, shape.head_size) == sizes
    assert (shape.dtype, shape.key_padding) == (dtype or "fp16", padding / 100)


def test_the_baseline_runs_first_and_the_choosers_last():
    assert parse_backends(["auto, Sage_Triton"]) == ["sdpa", "sage_triton", "auto"]
    assert set(parse_backends([""])) == set(BACKEND_NAMES) - {"sparse_triton"}
    assert set(parse_backends(["-sdpa_math"])) == set(BACKEND_NAMES) - {"sdpa_math", "sparse_triton"}


def test_sparse_attention_is_offered_at_several_settings():
    assert [entrant(name) for name in parse_backends(["sparse, -kitchen_spark"])] == [
        *((name, None, None) for name in ("sdpa", "sage_triton", "sage_triton_int8", "sparse_triton")),
        ("sparse_triton", 0.1, None),
        ("sparse_triton", None, 0.1),
        ("kitchen_sol", None, None),
    ]
    assert for_random_inputs(["sparse_triton", "sparse_triton@.2", "sparse_triton@5%"]) == [
        "sparse_triton@10%",
        "sparse_triton@5%",
    ]
    for setting, message in (("fast", "after the @"), ("200%", "up to 1"), ("7", "from 0.01 to 0.5")):
        with pytest.raises(UserError, match=message):
            parse_backends([f"sparse_triton@{setting}"])


@pytest.mark.parametrize(("text", "words"), [("all,-sage_trton", "Did you mean 'sage_triton'"), ("-sdpa", "left out")])
def test_a_bad_lineup_is_explained(text, words):
    with pytest.raises(UserError, match=words):
        parse_backends([text])


def test_a_far_peak_is_as_high_but_off_the_diagonal(device):
    near, far = (call_for(shape, device) for shape in parse_shapes(["1x1x512x512x64:peak50 1x1x512x512x64:farpeak50"]))
    near, far = ((call.query.float() @ call.key.float().mT).max(3) for call in (near, far))
    torch.testing.assert_close(far.values, near.values)
    assert (near.indices - torch.arange(512, device=device)).abs().max() < 40
    assert (far.indices - torch.arange(512, device=device)).abs().median() > 100
