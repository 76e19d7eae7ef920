"""PyTorch's own SDPA samples, on the GPU where there is one."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from attention_pack import attention
from support.hard_inputs import reference, relative_error

pytestmark = pytest.mark.slow

# In a process of its own, since importing PyTorch's test suite freezes torch.backends and reseeds everything.
EXPORT = """
import sys, torch
from torch.testing._internal.common_methods_invocations import op_db
[op] = [op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention"]
torch.save([((s.input, *s.args), s.kwargs) for s in op.sample_inputs("cpu", torch.float32)], sys.argv[1])
"""
# The samples are uniform in ±9, so their scores are sharp, and INT8 rounding moves them by a few tenths.
LIMITS = {"auto": 0.01, "sdpa": 0.01, "sdpa_math": 0.01, "fa2_triton": 0.01, "sage_triton": 0.08}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    path = tmp_path_factory.mktemp("opinfo") / "samples.pt"
    subprocess.run([sys.executable, "-c", EXPORT, str(path)], check=True)
    return torch.load(path)


@pytest.mark.parametrize(
    ("backend", "dtype"), [*((backend, torch.float16) for backend in LIMITS), ("fa2_triton", torch.bfloat16)]
)
def test_pytorchs_samples_pass(backend, dtype, samples, device, tap):
    assert len(samples) >= 20
    launches = None if backend == "auto" else tap(backend)
    for sample in samples:
        check_sample(sample, backend, LIMITS[backend], device, dtype, launches)


def check_sample(sample, backend, limit, device, dtype, launches):
    tensors = [tensor.to(device, dtype) for tensor in sample[0]]
    options = {name: value.to(device, dtype) if torch.is_tensor(value) else value for name, value in sample[1].items()}
    if options["dropout_p"]:
        if backend != "sdpa_math" and tensors[0].ndim == 4:  # In other shapes SDPA picks another kernel and draw.
            torch.manual_seed(0)
            expected = F.scaled_dot_product_attention(*tensors, **options)
            torch.manual_seed(0)
            torch.testing.assert_close(attention(*tensors, **options, backend=backend), expected)
        else:
            undropped = reference(*tensors, **{**options, "dropout_p": 0.0})
            assert 0.5 < relative_error(attention(*tensors, **options, backend=backend), undropped) < 1.5
        return
    before = len(launches.calls) if launches else None
    out, expected = attention(*tensors, **options, backend=backend, strict=True), reference(*tensors, **options)
    assert (out.shape, out.dtype) == (expected.shape, dtype)
    assert relative_error(out, expected) < limit, (backend, options)
    assert launches is None or len(launches.calls) == before + 1
