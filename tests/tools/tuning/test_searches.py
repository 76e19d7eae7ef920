from types import SimpleNamespace

from attention_pack.system.gpu import named
from attention_pack.tools.harness.shapes import parse_shapes
from attention_pack.tools.tuning.searches import plan_searches


def test_short_sequences_do_not_choose_the_tile_for_prompts():
    machine = SimpleNamespace(has_gpu=True, unavailable={}, device="cpu", gpu=named("gfx1100"))
    searches = plan_searches(parse_shapes(["animatediff 2x8x4096x77x40"]), ["fa2"], machine, None)
    assert [search.workload.keys for search in searches] == [77]
