"""Real diffusers models on the pack's kernels, in one process and in two."""

import copy
import json
import os
import subprocess
import sys

import pytest
import torch

from sandbox.locations import ROOT
from support.calls import one_nan
from support.hard_inputs import relative_error

pytestmark = pytest.mark.slow


@pytest.fixture
def hook():
    from attention_pack.integrations import diffusers

    return diffusers


def test_a_pipeline_whose_unet_calls_sdpa_itself(hook, tap, device):
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    pipeline = DDIMPipeline(UNet2DModel(8, **blocks, attention_head_dim=32), DDIMScheduler()).to(device)

    def draw():
        generator = torch.Generator().manual_seed(0)
        return torch.from_numpy(pipeline(generator=generator, num_inference_steps=2, output_type="np").images)

    expected, launches = draw(), tap("fa2_triton")
    hook.set_backend(pipeline, "sdpa_math")
    hook.set_backend(pipeline, "fa2_triton", strict=True)
    assert relative_error(draw(), expected) < 0.003
    hook.reset_backend(pipeline)
    assert torch.equal(draw(), expected)
    assert len(launches.calls) == 2


@torch.no_grad()
def test_a_mask_of_keys_means_what_it_means_to_diffusers(hook, tap, device):
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    from support.two_ranks import small_wan

    model, launches = small_wan(device)[0], tap("fa2_triton")
    hook.set_backend(model, "fa2_triton", strict=True)
    query, key = torch.randn(2, 2, 1, 32, device=device), torch.randn(2, 9, 1, 32, device=device)
    mask = torch.arange(9, device=device) < torch.tensor([[3], [9]], device=device)
    out = dispatch_attention_fn(query, key, key, mask, backend=model.blocks[0].attn1.processor._attention_backend)
    assert relative_error(out, dispatch_attention_fn(query, key, key, mask)) < 0.003
    assert len(launches.calls) == 1


@pytest.mark.parametrize("how", ["plain", "compiled", "with a cache"])
@torch.no_grad()
def test_nan_from_attention_never_reaches_the_caller(how, hook, tap, device):
    from diffusers.hooks import HookRegistry, ModelHook

    from support.two_ranks import small_wan

    class Remembering(ModelHook):
        _is_stateful = True

    (model, inputs), launches, passes = small_wan(device), tap("sdpa_math"), []
    expected = model(*inputs).sample
    hook.set_backend(model, "sdpa_math")
    model = copy.deepcopy(model)
    if how == "with a cache":
        HookRegistry.check_if_exists_or_initialize(model.blocks[0]).register_hook(Remembering(), "cache")
    model.proj_out.register_forward_hook(lambda *_: passes.append(1))
    run = torch.compile(model, backend="eager") if how == "compiled" else model
    for launches.fault in (None, None, one_nan, one_nan):
        assert relative_error(run(*inputs).sample, expected) < 0.003
    assert len(passes) == 4 + (how == "plain")  # Only there is a pass repeated.


def test_what_holds_no_attention_is_refused(hook):
    with pytest.raises(ValueError, match="holds no diffusers attention"):
        hook.set_backend(torch.nn.Linear(1, 1))


def test_two_ranks_match_one_process(tmp_path):
    """Both run their attention on the one GPU, where there is one."""
    paths = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    variables = {**os.environ, "PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-X", "faulthandler", "-m", "support.two_ranks", str(tmp_path)]
    ranks = [subprocess.Popen([*command, str(rank)], env=variables, cwd=tmp_path) for rank in range(2)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in range(2):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        print(results)
        assert len(results) == 5
        for (split, backend), result in ((name.split(" "), result) for name, result in results.items()):
            assert result["error"] < (0.003 if backend == "fa2_triton" else 0.02) < result["error_without"] / 3
            # The heads, queries and keys of each launch for self attention.
            assert result["launches"] == ([[1, 64, 64]] if split == "ulysses" else [[2, 32, 32]] * 2)
