"""What `.ci/wine` runs in Windows' Python, after each install."""

import os
import runpy
import shutil
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[0] = str(TESTS)
runpy.run_path(str(TESTS.parent / "__main__.py"))["load_package"]()

import torch  # noqa: E402

from attention_pack.attention_backends.registry import BACKENDS  # noqa: E402
from attention_pack.system import tritons  # noqa: E402
from support import radeon, radeon_driver  # noqa: E402
from support.calls import normal_call, right_output  # noqa: E402
from support.emulator.hip_runtime import Card  # noqa: E402
from support.hard_inputs import relative_error  # noqa: E402


def launch(kernel, card):
    radeon_driver.emulated_machine().select(card)
    reason = BACKENDS[f"{kernel}_triton"].why_unavailable(torch.device("cuda"))
    assert reason is None, reason
    calls = [normal_call(shape=(1, 1, 37, 64), keys=117, seed=seed) for seed in range(2)]
    made = radeon_driver.make_calls(kernel, calls, card=card)
    errors = [relative_error(one.out, right_output(call)) for one, call in zip(made, calls, strict=True)]
    print(card, [launch.name for launch in made[1].launches], f"error {max(errors):.1e}", flush=True)
    assert max(errors) < radeon.tolerance(kernel, torch.float16)
    assert [(one.planned, one.launches[-1].stream) for one in made] == [(True, 0), (False, 1)]


def stock():
    assert tritons.installed().version.startswith("3.6")
    assert tritons.private() is None
    launch("fa2", Card("gfx1100"))
    launch("sage", Card("gfx1201"))
    launch("fa2", Card("gfx1030"))
    driver = sys.modules["triton"].runtime.driver
    assert driver._active is driver._default is None
    # This torch is older than its Triton. Packages such as diffusers import its compiler, and must not break.
    for module in ("torch._dynamo", "torch._inductor.runtime.triton_heuristics", "torch._inductor.compile_fx"):
        __import__(module)


def usual():
    assert tritons.installed().version.startswith("3.7")
    launch("sage", Card("gfx1100"))
    launch("fa2", Card("gfx1201"))


def zluda():
    os.environ.update(TRITON_OVERRIDE_ARCH="gfx1100", TRITON_DEBUG="1")  # ComfyUI-Zluda guesses the one, and sets both.
    assert tritons.installed().version.startswith("3.4")
    launch("fa2", Card("gfx1030", zluda=True))
    assert "triton" not in sys.modules


if __name__ == "__main__":
    assert sys.platform == "win32"
    assert not any(map(shutil.which, ("cl", "clang-cl", "clang", "gcc", "tcc")))
    assert not list(Path(sys.prefix).glob("include/Python.h"))
    {"stock": stock, "usual": usual, "zluda": zluda}[sys.argv[1]]()
    assert not list((Path.home() / ".triton").rglob("*.pyd"))
