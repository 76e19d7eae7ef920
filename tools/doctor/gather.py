"""Reads the part of a snapshot that files and the operating system give, with no import of torch or Triton."""

from __future__ import annotations

import mmap
import os
import platform
import re
import shutil
import sys
import sysconfig
import uuid
from collections.abc import Mapping
from pathlib import Path

from ...system import packages, rocm, tritons
from ...system.child import PACKAGE_ROOT
from ...system.errors import UserError
from ...system.rocm_sdks import find_sdks
from ...system.shell import Shell
from ...system.text import read_text
from .display_adapters import find_adapters
from .interpreter import current_interpreter
from .snapshot import FlashAttn, Snapshot, TritonCache
from .windows_tools import find_windows_tools

# Only these reach a report: other variables may hold tokens.
VARIABLES = re.compile(
    r"CC|CXX|ROCM_(HOME|PATH)|HIP_PATH|HSA_OVERRIDE_GFX_VERSION\w*|(HIP|CUDA|ROCR)_VISIBLE_DEVICES|PYTORCH_NVCC"
    r"|TRITON_(HOME|CACHE_DIR|OVERRIDE_ARCH|LIBHIP_PATH|INTERPRET)|TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
    r"|FLASH_ATTENTION_TRITON_AMD_ENABLE|AITER_TRITON_ONLY|GPU_ARCHS|PYTHONUTF8|VCINSTALLDIR"
)
PROGRAMS = ("git", "link", "apt", "dnf", "pacman")
KFD = Path("/dev/kfd")
_OFFLOAD_TARGET = b"amdgcn-amd-amdhsa--"


def gather(shell: Shell) -> Snapshot:
    windows = shell.windows
    supplied = rocm.prepare_triton()
    triton = packages.module_path("triton")
    torch = packages.torch_build()
    python_folders = [Path(sys.base_prefix), Path(sys.executable).parent]
    comfyui_roots = [PACKAGE_ROOT.parent.parent, Path(sys.prefix).parent]  # above custom_nodes, or above its venv
    return Snapshot(
        system=platform.platform(terse=windows),
        shell=shell,
        python=current_interpreter(windows),
        pack=str(PACKAGE_ROOT),
        cache=_cache(os.environ, triton),
        environment={
            name: value for name, value in os.environ.items() if VARIABLES.fullmatch(name) and name not in supplied
        },
        supplied=supplied,
        adapters=tuple(find_adapters(windows)),
        packages=packages.installed_versions(),
        torch=torch,
        torchs_triton=None if windows else packages.triton_that_torch_requires(),
        triton=triton is not None,
        private_triton=private.version if (private := tritons.private()) else None,
        sdks=tuple(find_sdks(os.environ, windows)),
        compiler=_compiler(triton, windows, hip=bool(torch and torch.hip)),
        programs={name: path for name in PROGRAMS if (path := shutil.which(name))},
        windows_tools=find_windows_tools(os.environ, python_folders) if windows else None,
        kfd_denied=KFD.exists() and not os.access(KFD, os.R_OK | os.W_OK),
        flash=_flash_attn(),
        stock_sage=_stock_sage(),
        zluda_files=bool(shutil.which("zluda")) or any(os.path.isdir(root / "zluda") for root in comfyui_roots),
        kitchen_wanted=next(filter(None, map(pinned_kitchen, comfyui_roots)), None),
    )


def set_by_comfyui() -> tuple[str, ...]:
    """Of VARIABLES, those that ComfyUI's main.py sets, whatever they were before."""
    flags = getattr(sys.modules.get("comfy.cli_args"), "args", None)
    chose_device = any(getattr(flags, name, None) is not None for name in ("cuda_device", "default_device"))
    return ("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES") * chose_device)


def pinned_kitchen(comfyui: Path) -> str | None:
    try:
        match = re.search(r"^comfy[-_]kitchen==([\d.]+)", read_text(comfyui / "requirements.txt"), re.MULTILINE)
    except UserError:
        return None
    return match[1] if match else None


def _compiler(triton: Path | None, windows: bool, hip: bool) -> str | None:
    """Follows Triton's own order."""
    if "CC" in os.environ:
        return shutil.which(os.environ["CC"])
    if not windows:
        return shutil.which("gcc") or shutil.which("clang")
    platlib = Path(sysconfig.get_path("platlib"))
    if triton and rocm.triton_finds(triton, platlib, windows).compiler:
        return str(platlib / rocm.PIP_CLANG)
    if hip:  # What is left to Triton cannot read HIP's headers.
        return None
    tiny = platlib / "triton/runtime/tcc/tcc.exe"
    in_prompt = shutil.which("cl") if "VCINSTALLDIR" in os.environ else None
    return in_prompt or (str(tiny) if tiny.is_file() else shutil.which("cl") or shutil.which("gcc"))


def _cache(environment: Mapping[str, str], triton: Path | None) -> TritonCache:
    home = environment.get("TRITON_HOME") or os.path.expanduser("~")
    path = Path(os.path.abspath(environment.get("TRITON_CACHE_DIR") or os.path.join(home, ".triton", "cache")))
    try:
        existing = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
        trial = existing / uuid.uuid4().hex  # Where Windows denies access, mkdtemp retries for hours.
        trial.mkdir()
        trial.rmdir()
        writable = True
    except (OSError, StopIteration):
        writable = False
    takes_long_paths = triton is None or packages.file_mentions(triton / "runtime/cache.py", "normalize_path")
    return TritonCache(str(path), writable, takes_long_paths)


def _flash_attn() -> FlashAttn | None:
    package = packages.module_path("flash_attn")
    if package is None or not (package / "flash_attn_interface.py").is_file():  # FlashAttention 4 shares the name.
        return None
    extension = packages.module_path("flash_attn_2_cuda")
    return FlashAttn(str(extension), radeon_targets(extension)) if extension else FlashAttn()


def radeon_targets(library: Path) -> tuple[str, ...]:
    """Every bundle of GPU code starts with the whole list, so the first is enough. A compressed one shows none."""
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            start = data.find(_OFFLOAD_TARGET)
            header = data[start : start + 4096] if start >= 0 else b""
    except (OSError, ValueError):
        return ()
    return tuple(sorted({arch.decode() for arch in re.findall(_OFFLOAD_TARGET + rb"(gfx(?:1\d{3}|9\d[\da]))", header)}))


def _stock_sage() -> bool:
    package = packages.module_path("sageattention")
    return package is not None and packages.file_mentions(package / "attn_qk_int8_per_block.py", "BLOCK_M = 128")
