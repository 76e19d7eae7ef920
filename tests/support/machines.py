"""Snapshots of healthy machines, for tests to break, and folders laid out as installers leave them."""

import os
import sys
from dataclasses import replace

from attention_pack.system import gpu
from attention_pack.system.packages import TorchBuild
from attention_pack.system.rocm_sdks import RocmSdk
from attention_pack.system.shell import Shell
from attention_pack.tools.doctor.display_adapters import Adapter
from attention_pack.tools.doctor.interpreter import Interpreter
from attention_pack.tools.doctor.snapshot import WORKS, Proof, Snapshot, Trials, TritonCache
from attention_pack.tools.doctor.windows_tools import RUNTIME_LIBRARIES, Library, Msvc, WindowsTools

PORTABLE = r"C:\ai\python_embeded"
DEVEL = PORTABLE + r"\Lib\site-packages\_rocm_sdk_devel"
VISUAL_C = r"C:\Program Files\Microsoft Visual Studio\2022\Community\VC"
MSVC = Msvc("14.44.35207", VISUAL_C + r"\Tools\MSVC\14.44.35207\bin\Hostx64\x64", VISUAL_C + r"\vcvars64.bat")
BUILD_PACKAGES = dict.fromkeys(
    ["pip", "setuptools", "setuptools-scm", "wheel", "packaging", "psutil", "einops", "ninja"], "1"
)
PROOFS = tuple(Proof(name, WORKS) for name in ("fa2_triton", "sdpa", "sdpa_flash"))

RADEON_WINDOWS = Snapshot(
    system="Windows-11",
    shell=Shell("cmd", True, r"C:\Users\Zoë Q", "Zoë Q"),
    python=Interpreter(PORTABLE + r"\python.exe", "3.12.10", "portable", PORTABLE),
    pack=r"C:\ai\ComfyUI\custom_nodes\pack",
    cache=TritonCache(r"C:\Users\Zoë Q\.triton\cache"),
    adapters=(Adapter("amd", "AMD Radeon RX 9070 XT", "32.0.22029.9039"),),
    packages={**BUILD_PACKAGES, "triton-windows": "3.7.1.post27", "rocm": "7.14.0", "rocm-sdk-core": "7.14.0"},
    torch=TorchBuild("2.12.0+rocm7.14.0", hip="7.14.60850"),
    triton=True,
    sdks=(
        RocmSdk(
            "pip",
            DEVEL,
            "7.14.0",
            DEVEL + r"\include",
            DEVEL + r"\bin\amdhip64_7.dll",
            DEVEL + r"\lib\llvm\bin\clang-cl.exe",
            DEVEL + r"\bin\hipcc.exe",
            DEVEL + r"\lib\llvm\amdgcn\bitcode",
        ),
    ),
    compiler=DEVEL + r"\lib\llvm\bin\clang-cl.exe",
    programs={"git": r"C:\Program Files\Git\cmd\git.exe"},
    windows_tools=WindowsTools(
        MSVC,
        "10.0.26100.0",
        tuple(Library(rf"C:\Windows\System32\{name}", (14, 44)) for name in RUNTIME_LIBRARIES),
        long_paths=True,
    ),
    trials=Trials(gpus=(gpu.named("gfx1201"),), proofs=PROOFS),
)
RADEON_LINUX = Snapshot(
    system="Linux-6.14",
    shell=Shell("sh", False, "/home/zoe", "zoe"),
    python=Interpreter("/home/zoe/comfy/venv/bin/python", "3.12.3", "venv"),
    pack="/home/zoe/comfy/custom_nodes/pack",
    cache=TritonCache("/home/zoe/.triton/cache"),
    adapters=(Adapter("amd", "AMD device 0x744c", "amdgpu 6.14"),),
    packages={**BUILD_PACKAGES, "triton-rocm": "3.6.0"},
    torch=TorchBuild("2.11.0+rocm7.2", hip="7.2.26015"),
    triton=True,
    sdks=(
        RocmSdk(
            "system", "/opt/rocm", "7.2", "/opt/rocm/include", None, "/opt/rocm/llvm/bin/clang", "/opt/rocm/bin/hipcc"
        ),
    ),
    compiler="/usr/bin/gcc",
    programs={"git": "/usr/bin/git", "apt": "/usr/bin/apt"},
    trials=Trials(gpus=(gpu.named("gfx1100"),), proofs=PROOFS),
)
GEFORCE_DESKTOP = replace(
    RADEON_WINDOWS,
    shell=replace(RADEON_WINDOWS.shell, kind="powershell"),
    python=Interpreter(r"C:\Users\Zoë Q\Documents\ComfyUI\.venv\Scripts\python.exe", "3.12.11", "Desktop"),
    adapters=(Adapter("nvidia", "NVIDIA GeForce RTX 4090", "581.57"),),
    packages={"triton-windows": "3.6.0.post26"},
    torch=TorchBuild("2.10.0+cu130", cuda="13.0"),
    sdks=(),
    compiler="tcc.exe",
    windows_tools=replace(RADEON_WINDOWS.windows_tools, msvc=None, windows_sdk=None, long_paths=False),
    trials=Trials(gpus=(gpu.named("sm89"),), proofs=PROOFS),
)


def changed(snapshot, **changes):
    """A dict changes some fields of a part, or some keys of a mapping, where None removes one."""
    for name, change in changes.items():
        old = getattr(snapshot, name)
        if isinstance(change, dict) and isinstance(old, dict):
            change = {key: value for key, value in {**old, **change}.items() if value is not None}
        elif isinstance(change, dict):
            change = replace(old, **change)
        snapshot = replace(snapshot, **{name: change})
    return snapshot


def lay_out(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def distribution(name, version):
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    return {f"{name.replace('-', '_')}-{version}.dist-info/METADATA": metadata}


def write_program(path, source):
    """A real executable that runs this Python source. Returns its path, which on Windows ends in .bat."""
    script = lay_out(path.parent, {f"{path.name}.py": source}) / f"{path.name}.py"
    if os.name == "nt":
        path = path.with_suffix(".bat")
        path.write_text(f'@"{sys.executable}" "%~dp0{script.name}" %*\n', encoding="utf-8")
    else:
        path.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{script}" "$@"\n', encoding="utf-8")
        path.chmod(0o755)
    return path
