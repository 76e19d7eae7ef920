"""Which tokens stay exact, in the real classes of the models that people run."""

import math
from types import SimpleNamespace

import pytest
import torch

import sandbox.comfyui  # noqa: F401
from attention_pack.attention_backends.state.sparse_memory import Exact
from attention_pack.nodes.patching.forward_pass.evaluation import current
from attention_pack.nodes.patching.forward_pass.sparse.exact_tokens import exact_tokens, hints_from
from attention_pack.nodes.patching.models.patch import observe
from sandbox.random_models import sample
from support import families
from support.selecting import Selected

PROMPT = ((0, 7),)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen", {43: Exact(PROMPT, PROMPT)}),
        ("krea2", {43: Exact(PROMPT, PROMPT), 7: Exact(PROMPT)}),
        ("zimage", {96: Exact(((0, 32),), ((0, 32),)), 32: Exact(((0, 32),)), 64: Exact()}),  # padded to 32 and 64
        ("h3", {55: Exact(((0, 23),), ((0, 23),))}),  # with 16 of sound
        ("wan", {32: Exact(), 7: Exact(PROMPT)}),
        ("ltx2", {32: Exact(), 7: Exact(PROMPT)}),
    ],
)
def test_the_prompt_is_exact(family, expected):
    """`expected` goes by the count of keys."""
    built, found = families.family(family), {}

    def note(observed, proceed):
        query, key, value = observed.call.tensors
        found[key.shape[2]] = current.evaluation.sparse.place(observed.call, 0, {}).exact
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)

    sample(built, observe(Selected(built.model, "sparse_triton").model, note), steps=1, cfg=1.0)
    assert {keys: found.get(keys) for keys in expected} == expected


def test_the_keys_that_qwen_image_21_has_beyond_its_queries_are_exact():
    """ComfyUI 0.30 lacks that model. It puts the prompt's and the references' keys before those of the image."""
    hints = hints_from(SimpleNamespace(reset_prefix_cache=None), torch.empty(1, 64, 10, 10), torch.empty(1, 7, 32), {})
    assert exact_tokens(hints, 100, 150) == Exact(((0, 50),))


def test_what_models_tell_of_references_and_sound():
    kinds = [(0, 10, "text"), (10, 40, "ref_img"), (40, 50, "audio"), (50, 200, "video")]
    h3 = {"minimax_h3_layout": SimpleNamespace(seq_len=200, segments=kinds)}
    assert exact_tokens(h3, 200, 200) == Exact(((0, 50),), ((0, 10), (40, 50)))
    assert exact_tokens(h3, 10, 10) == Exact()
    kontext = {"img_slice": [7, 100], "reference_image_num_tokens": [20, 10]}
    assert exact_tokens(kontext, 100, 100) == Exact(((0, 7), (70, 100)), ((0, 7),))
    grid = (2, 4, 5)
    assert exact_tokens({"grid_sizes": grid}, math.prod(grid), math.prod(grid)) == Exact()
    assert exact_tokens({"grid_sizes": grid}, 45, 45) == Exact(((0, 5), (40, 45)))
