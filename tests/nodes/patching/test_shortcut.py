"""Calls that repeat a layout skip the way there, and must end as if they had not."""

import itertools
import random

import pytest
import torch

from attention_pack.attention_backends.guard.guarded_run import GuardedRun
from attention_pack.nodes.patching.forward_pass.calls import HOOK
from attention_pack.nodes.patching.forward_pass.evaluation import Evaluation
from attention_pack.nodes.patching.forward_pass.selection import Selection
from attention_pack.nodes.patching.interception import serving
from attention_pack.nodes.patching.interception.override import make_override
from sandbox.prompts import relative_error
from support.calls import Tap, one_nan, raises

from comfy.ldm.modules.attention import attention_pytorch

HEADS, SIZE, TOKENS = 2, 16, 6
WIDTH = HEADS * SIZE
FORMS = {
    "plain": lambda new: [new(2, TOKENS, WIDTH) for _ in range(3)],
    "fused": lambda new: new(2, TOKENS, 3 * WIDTH).chunk(3, 2),
    "channels first": lambda new: [new(2, WIDTH, TOKENS).mT for _ in range(3)],
    "other dtypes": lambda new: [new(2, TOKENS, WIDTH), new(2, TOKENS, WIDTH).half(), new(2, TOKENS, WIDTH).half()],
    "by heads": lambda new: [new(2, HEADS, TOKENS, SIZE) for _ in range(3)],
    "one K for all": lambda new: [new(batch, HEADS, TOKENS, SIZE) for batch in (2, 1, 1)],
}


@pytest.fixture
def long_ways(monkeypatch):
    seen, by_heads = [], serving.by_heads
    monkeypatch.setattr(serving, "by_heads", lambda *args: seen.append(None) or by_heads(*args))
    return seen


def through(evaluation, *args, **options):
    return attention_pytorch(*args, HEADS, **options, transformer_options={HOOK: make_override(evaluation)})


@pytest.mark.parametrize("backend", ["sdpa", "sdpa_math"])  # Their outputs lie differently in memory.
@torch.inference_mode()
def test_any_order_of_forms_gives_what_comfyui_gives(backend, long_ways, device):
    evaluation = Evaluation(Selection(backend, strict=True))
    cases = list(itertools.product(FORMS, [False, True], [None, 0.5], [False, True]))
    random.Random(0).shuffle(cases)
    for form, by_heads, scale, masked in cases:
        q, k, v = FORMS[form](lambda *shape: torch.randn(shape, device=device))
        mask = torch.randn(TOKENS, TOKENS, device=device) if masked else None
        options = {"skip_reshape": q.ndim == 4, "skip_output_reshape": by_heads, "scale": scale, "mask": mask}
        out = through(evaluation, q, k, v, **options)
        expected = attention_pytorch(q, k.float(), v.float(), HEADS, **options)
        assert (out.shape, relative_error(out, expected) < 1e-3) == (expected.shape, True), form
    assert evaluation.calls == len(cases)
    assert len(cases) - len(long_ways) == 3 * (len(FORMS) - 1)  # all but each form's first, unless it is converted


@torch.inference_mode()
def test_a_call_that_asks_for_full_precision_does_not_follow_one_that_did_not(monkeypatch, device):
    evaluation, tap = Evaluation(Selection("sage_triton")), Tap(monkeypatch, "sage_triton")
    q = torch.randn(1, TOKENS, WIDTH, device=device).half()
    for options in ({}, {}, {"low_precision_attention": False}, {"attn_precision": torch.float32}):
        through(evaluation, q, q, q, **options)
    assert len(tap.calls) == 2


@pytest.mark.parametrize("fault", [one_nan, raises])
@torch.inference_mode()
def test_the_guard_mends_a_fault_on_the_shortcut(fault, monkeypatch, long_ways, device):
    evaluation, q = Evaluation(Selection("sdpa")), torch.randn(1, TOKENS, WIDTH, device=device)
    tap = Tap(monkeypatch, "sdpa", lambda out, tile: fault(out, tile) if len(tap.calls) > 2 else out)
    with GuardedRun() as run:
        outs = run.evaluate(lambda: [through(evaluation, q, q, q) for _ in range(4)], device)
    assert all(relative_error(out, attention_pytorch(q, q, q, HEADS)) < 1e-3 for out in outs)
    assert (len(long_ways), run.calls.total(), run.notes[0].split()[0]) == (1, 4, "sdpa")
