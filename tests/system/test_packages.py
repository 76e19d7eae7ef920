import pytest
import torch

from attention_pack.system import packages


def test_torchs_files_say_what_torch_itself_says():
    assert packages.torch_build() == packages.TorchBuild(torch.__version__, torch.version.cuda, torch.version.hip)


@pytest.mark.parametrize(
    ("version", "requirement"),
    [
        ("2.10.0a0+rocm7.11.0a20260121", "triton-windows>=3.6,<3.7"),
        ("2.9.1+rocmsdk20260116", "triton-windows>=3.6,<3.7"),
        ("2.13.1+cu130", "triton-windows>=3.7,<3.8"),
        ("2.1.0", None),
        ("2.31.0", None),
        ("unknown", None),
    ],
)
def test_the_triton_for_a_torch(version, requirement):
    assert packages.triton_requirement(version) == requirement
