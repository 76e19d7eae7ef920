"""One of two processes that run a small Wan through diffusers' context parallelism: `<folder> <rank>`."""

import datetime
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
from diffusers import ContextParallelConfig, WanTransformer3DModel
from torch import distributed
from torch.utils._pytree import tree_map_only

from sandbox.locations import ROOT

CASES = [(split, backend) for split in ("ulysses", "ring") for backend in ("fa2_triton", "sage_triton")]
CASES.append(("ulysses", "sparse_triton"))


def small_wan(device):
    """The model, and its inputs: 64 tokens of video and 6 of text."""
    torch.manual_seed(0)
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16, "ffn_dim": 32, "num_layers": 1}
    model = WanTransformer3DModel(num_attention_heads=2, attention_head_dim=64, **sizes).eval().requires_grad_(False)
    model.blocks[0].scale_shift_table[:, 2] = 4  # the gate of self attention, so that it shows in the output
    inputs = torch.randn(1, 4, 4, 8, 8), torch.tensor([500]), torch.randn(1, 6, 16)
    return model.to(device), [tensor.to(device) for tensor in inputs]


def compare(split, backend):
    from attention_pack.attention_backends.plan import Plan
    from attention_pack.integrations.diffusers import set_backend

    from .hard_inputs import relative_error

    model, inputs = small_wan("cpu")
    expected = model(*inputs).sample
    with model.blocks[0].attn1.register_forward_hook(lambda module, given, out: out * 0):
        without = model(*inputs).sample
    set_backend(model, backend, strict=True, density=1.0 if backend == "sparse_triton" else None)
    with (  # diffusers wants an accelerator, and torch would give one NCCL, which refuses two ranks on one GPU.
        mock.patch("torch._C._get_accelerator", return_value=torch.device("cpu")),
        mock.patch("torch.accelerator.device_count", return_value=1),
        mock.patch("torch.cuda.is_available", return_value=False),
    ):
        model.enable_parallelism(config=ContextParallelConfig(**{f"{split}_degree": 2}))
    launches, launch = [], Plan.launch

    def counted(plan, call, *rest):
        if plan.backend.name == backend and call.key.shape[2] > 6:
            launches.append([*call.query.shape[1:3], call.key.shape[2]])
        return launch(plan, call, *rest)

    Plan.launch = counted
    [out] = model(*inputs, return_dict=False)
    Plan.launch = launch
    errors = {"error": relative_error(out, expected), "error_without": relative_error(without, expected)}
    return {"launches": launches, **{name: float(error) for name, error in errors.items()}}


def attend_on_gpu():
    """The model stays on the CPU, since the ranks die when GPU tensors go through diffusers' exchanges over gloo."""
    from attention_pack.integrations import route

    attention = route.attention

    def on_gpu(*args, **kwargs):
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cuda, (args, kwargs))
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, attention(*args, **kwargs))

    route.attention = on_gpu


def main(folder, rank):
    runpy.run_path(str(ROOT / "__main__.py"))["load_package"]()
    if torch.cuda.is_available():
        attend_on_gpu()
    meeting, patience = (folder / "meeting").as_uri(), datetime.timedelta(minutes=5)
    distributed.init_process_group("gloo", meeting, patience, world_size=2, rank=rank)
    results = {" ".join(case): compare(*case) for case in CASES}
    (folder / f"{rank}.json").write_text(json.dumps(results))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
