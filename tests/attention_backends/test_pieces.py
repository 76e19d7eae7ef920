"""Calls that are too long for one launch, or too large for memory, are cut without changing the result."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_pack.attention_backends.adapters.bases import torch_sdpa
from attention_pack.attention_backends.auto.host import Host
from attention_pack.attention_backends.calls import pieces
from attention_pack.attention_backends.dispatch import attend
from attention_pack.attention_backends.plan import Request
from support.calls import normal_call, right_output


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_pieces_add_up_to_the_whole(data):
    batches, key_heads, group = (data.draw(st.integers(1, 3)) for _ in range(3))
    queries, keys = data.draw(st.integers(1, 50)), data.draw(st.integers(1, 50))
    call = normal_call("cpu", (batches, key_heads * group, queries, 4), keys, key_heads, torch.float64)
    sizes = [data.draw(st.sampled_from([1, size])) for size in (batches, key_heads * group, queries, keys)]
    bias = torch.randn(sizes, generator=torch.Generator().manual_seed(0))
    call = call._replace(mask=data.draw(st.sampled_from([None, bias, bias > -1])), causal=data.draw(st.booleans()))
    limit, takes_masks, seen = data.draw(st.integers(1, call.pairs)), data.draw(st.booleans()), []

    def run(piece):
        seen.append(piece)
        return right_output(piece)

    torch.testing.assert_close(pieces.run_in_pieces(run, call, limit, takes_masks), right_output(call))
    assert sum(piece.pairs for piece in seen) == call.pairs
    if takes_masks or not call.causal:
        assert max(piece.pairs for piece in seen) <= max(limit, pieces.FEWEST_ROWS * keys)
    if not takes_masks:
        assert all((piece.mask is None) == (call.mask is None) for piece in seen)


def test_fallback_never_builds_a_score_matrix_that_cannot_fit(monkeypatch):
    monkeypatch.setattr(torch_sdpa, "MAX_SCORES", 1000)
    sizes, run = [], torch_sdpa.run_prepared
    monkeypatch.setattr(torch_sdpa, "run_prepared", lambda call: sizes.append(call.pairs) or run(call))
    host = Host("attention_pytorch", lambda call: sizes.append(call.pairs), uses_sdpa=True)
    call = normal_call(dtype=torch.float64, host=host)
    call = call._replace(value=call.value[..., :8])  # No fused kernel on the CPU takes this.
    for backend in ("fa2_triton", "sdpa_math"):
        torch.testing.assert_close(attend(Request(backend), call), right_output(call))
    assert sizes == [16 * 48] * 12
