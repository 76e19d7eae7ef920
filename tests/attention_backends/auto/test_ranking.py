import pytest

from attention_pack.attention_backends.auto import ranking
from attention_pack.attention_backends.registry import BACKENDS


@pytest.mark.parametrize(("peer_seconds", "winner"), [(33e-6, "fa2_triton"), (15e-6, "sdpa_efficient")])
def test_another_backend_must_also_make_up_for_the_guards_sum(peer_seconds, winner):
    assert ranking.fastest_first({"fa2_triton": 41e-6, "sdpa_efficient": peer_seconds})[0] == winner


def test_the_backends_that_are_spared_the_sum_are_those_that_the_guard_spares():
    assert set(ranking.SELF_CHECKING_NAMES) == {name for name, backend in BACKENDS.items() if backend.kernel}
