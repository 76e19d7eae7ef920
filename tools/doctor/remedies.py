"""The commands that mend faults, written for one machine's Python and shell."""

from __future__ import annotations

import re

from ...system import packages, tritons
from .findings import Remedy
from .snapshot import Snapshot

TORCH_PACKAGES = ("torch", "torchvision", "torchaudio")
PYTORCH_INDEX = "https://download.pytorch.org/whl/"
AMD_INDEX = "https://repo.amd.com/rocm/"
AMD_NIGHTLY_INDEX = "https://rocm.nightlies.amd.com/"
PYTHON_PACKAGE = "https://www.nuget.org/api/v2/package/python/"  # CPython's own, with include and libs
LINUX_PACKAGES = {
    "apt": {"verb": "install", "compiler": "build-essential", "headers": "python{release}-dev", "git": "git"},
    "dnf": {"verb": "install", "compiler": "gcc-c++", "headers": "python{release}-devel", "git": "git"},
    "pacman": {"verb": "-S", "compiler": "base-devel", "headers": "python", "git": "git"},
}


def install(snapshot: Snapshot, *arguments: str) -> str:
    return snapshot.shell.command(*snapshot.python.install(*arguments))


def uninstall(snapshot: Snapshot, *names: str) -> str:
    return snapshot.shell.command(*snapshot.python.uninstall(*names))


def pack(*arguments: str) -> Remedy:
    """One of our own verbs."""
    return lambda snapshot: [snapshot.shell.command(*snapshot.python.start, snapshot.pack, *arguments)]


def setting(name: str, value: str | None) -> Remedy:
    return lambda snapshot: [snapshot.shell.set(name, value)]


def install_torch(snapshot: Snapshot) -> list[str]:
    """The build for the card that is there, or else for the vendor of the present build.

    Only a check that saw this very torch fail may call this. A log's line proves nothing of the torch that is here.
    """
    if snapshot.zluda:  # Its installer has patched this torch.
        return []
    card = snapshot.adapters[0] if snapshot.adapters else None
    radeon = snapshot.gpu.vendor == "amd" if snapshot.gpu else card.vendor == "amd" if card else snapshot.rocm
    if radeon:
        return install_radeon_torch(snapshot, radeon_arch(snapshot))
    old = card and re.search(r"GTX (9\d0|10\d0)|V100|P100|P40\b", card.name)  # CUDA 13 dropped the cards before Turing.
    return _replace_torch(snapshot, PYTORCH_INDEX + ("cu126" if old else "cu130"), *TORCH_PACKAGES)


def install_radeon_torch(snapshot: Snapshot, arch: str | None) -> list[str]:
    device = f"[device-{arch or 'all'}]"
    # Later ones go with a Triton that dropped these cards.
    limit = "<2.15" if arch and arch.startswith("gfx10") else ""
    requirements = (f"torch{device}{limit}", f"torchvision{device}", "torchaudio")
    return _replace_torch(snapshot, AMD_INDEX + "whl-multi-arch/", *requirements)


def add_device_wheels(snapshot: Snapshot) -> list[str]:
    """Where AMD's torch comes in parts. Pinned to the installed version, pip only adds those that are missing."""
    arch = radeon_arch(snapshot) or snapshot.log.arch
    if not (snapshot.torch and arch and any(name.startswith("amd-torch-device-") for name in snapshot.packages)):
        return []
    requirement = f"torch[device-{arch}]=={snapshot.torch.version}"
    return [install(snapshot, "--index-url", _amd_index(snapshot), requirement)]


def match_torchvision(snapshot: Snapshot) -> list[str]:
    version = snapshot.torch.version if snapshot.torch else ""
    if not (build := re.search(r"\+(cu\d+|cpu|rocm\d+\.\d+)$", version)):
        return []
    requirements = ("--index-url", PYTORCH_INDEX + build[1], f"torch=={version}", "torchvision")
    return [uninstall(snapshot, "torchvision"), install(snapshot, *requirements)]


def update_kitchen(snapshot: Snapshot) -> list[str]:
    wanted = (
        [f"comfy-kitchen=={snapshot.kitchen_wanted}"] if snapshot.kitchen_wanted else ["--upgrade", "comfy-kitchen"]
    )
    return [install(snapshot, "--no-deps", *wanted)]


def _replace_torch(snapshot: Snapshot, index: str, *requirements: str) -> list[str]:
    remove = [uninstall(snapshot, *TORCH_PACKAGES)] if snapshot.torch else []
    return [*remove, install(snapshot, "--index-url", index, *requirements)]


def radeon_arch(snapshot: Snapshot) -> str | None:
    gpu = snapshot.card
    if gpu and gpu.arch.startswith("gfx"):
        return gpu.real_arch or gpu.arch
    return next((adapter.arch for adapter in snapshot.adapters if adapter.arch), None)


def _chosen_triton(snapshot: Snapshot) -> tuple[int, ...]:
    return tritons.release_for(filter(None, [radeon_arch(snapshot)]))


def private_triton(snapshot: Snapshot) -> list[str]:
    chosen = _chosen_triton(snapshot)
    release = [] if chosen == tritons.PRIVATE_RELEASE else ["--release", packages.dotted(chosen)]
    return list(pack("private-triton", *release)(snapshot))


def install_triton(snapshot: Snapshot) -> list[str]:
    """The one that goes with torch, and the pack's own where its kernels cannot use that one."""
    torch = snapshot.torch.version if snapshot.torch else ""
    wanted, private = packages.triton_for_torch(torch), private_triton(snapshot)
    if snapshot.zluda or snapshot.log.zluda:  # Its Triton is a build of its own.
        return private
    # All builds share one folder, so removing one damages the others: remove all, then install one.
    remove = [uninstall(snapshot, *snapshot.tritons)] if snapshot.tritons else []
    name, index = "triton-windows" if snapshot.windows else "triton", None
    if snapshot.rocm and not snapshot.windows:
        if snapshot.pip_sdk:
            index = _amd_index(snapshot)
        elif match := re.search(r"\+(rocm\d+\.\d+)$", torch):
            name, index = "triton-rocm", PYTORCH_INDEX + match[1]
    if wanted and wanted < packages.OLDEST_TRITON and snapshot.windows and snapshot.rocm:
        wanted = packages.OLDEST_TRITON  # No older triton-windows knows a Radeon.
    requirement = packages.requirement(name, wanted) if wanted else name
    commands = [*remove, install(snapshot, *(["--index-url", index] if index else []), requirement)]
    return commands + (private if wanted and wanted < packages.OLDEST_TRITON else [])


def install_rocm(snapshot: Snapshot) -> list[str]:
    """The SDK with its headers and compiler, at the version that torch needs."""
    version = snapshot.packages.get("rocm") if snapshot.pip_sdk else None
    if not version and snapshot.torch and (match := re.search(r"\+rocm(\d+\.\d+\.\d\w*)", snapshot.torch.version)):
        version = match[1]
    requirement = "rocm[libraries,devel]" + (f"=={version}" if version else "")
    unpack = snapshot.shell.command(*snapshot.python.start, "-m", "rocm_sdk", "init")
    return [install(snapshot, "--index-url", _amd_index(snapshot), requirement), unpack]


def _amd_index(snapshot: Snapshot) -> str:
    nightly = re.search(
        r"\da20\d{6}", snapshot.packages.get("rocm", "") + (snapshot.torch.version if snapshot.torch else "")
    )
    prefix = "rocm-sdk-libraries-"  # Older releases have one index for each family, such as gfx110X-all.
    family = next((name.removeprefix(prefix) for name in snapshot.packages if name.startswith(prefix)), None)
    folder = f"{'v2' if nightly else 'whl'}/{family.replace('x-', 'X-')}/" if family else "whl-multi-arch/"
    return (AMD_NIGHTLY_INDEX if nightly else AMD_INDEX) + folder


def add_python_headers(snapshot: Snapshot) -> list[str]:
    shell, python = snapshot.shell, snapshot.python
    if not snapshot.windows:
        return _linux_package(snapshot, "headers")
    folder = python.base
    archive = shell.join(folder, "python-headers.zip")
    return [
        shell.command("curl.exe", "-fL", "-o", archive, PYTHON_PACKAGE + python.version),
        shell.command(
            "tar.exe", "-xf", archive, "-C", folder, "--strip-components", "1", "tools/include", "tools/libs"
        ),
    ]


def install_compiler(snapshot: Snapshot) -> list[str]:
    if not snapshot.windows:
        return _linux_package(snapshot, "compiler")
    workload = "--passive --wait --add Microsoft.VisualStudio.Workload.VCTools --includeRecommended"
    return [_winget(snapshot, "Microsoft.VisualStudio.2022.BuildTools", "--force", "--override", workload)]


def install_git(snapshot: Snapshot) -> list[str]:
    return [_winget(snapshot, "Git.Git")] if snapshot.windows else _linux_package(snapshot, "git")


def update_vc_runtime(snapshot: Snapshot) -> list[str]:
    commands = [_winget(snapshot, "Microsoft.VCRedist.2015+.x64", "--force")]
    tools = snapshot.windows_tools
    for library in tools.runtime if tools else ():
        folder, _, name = library.path.replace("/", "\\").rpartition("\\")
        if tools and folder.lower() != tools.system_folder.lower():  # Python's own copies come before the system's.
            commands.append(snapshot.shell.copy(snapshot.shell.join(tools.system_folder, name), folder))
    return commands


def allow_long_paths(snapshot: Snapshot) -> list[str]:
    key = r"HKLM\SYSTEM\CurrentControlSet\Control\FileSystem"
    return [f"reg add {snapshot.shell.quote(key)} /v LongPathsEnabled /t REG_DWORD /d 1 /f"]


def clear_cache(snapshot: Snapshot) -> list[str]:
    # A folder that the user named may hold more than the cache, so it is left behind and not removed.
    if "TRITON_CACHE_DIR" in snapshot.environment:
        return [snapshot.shell.set("TRITON_CACHE_DIR", snapshot.cache.path + "-new")]
    return [snapshot.shell.remove_folder(snapshot.cache.path)]


def move_cache(snapshot: Snapshot) -> list[str]:
    if snapshot.windows:
        return [snapshot.shell.set("TRITON_CACHE_DIR", r"C:\triton-cache")]
    named = [name for name in ("TRITON_CACHE_DIR", "TRITON_HOME") if name in snapshot.environment]
    unset = [snapshot.shell.set(name, None) for name in named]
    return unset or ['export TRITON_CACHE_DIR="/var/tmp/triton-cache-$(id -u)"']


def replace_flash_attn(snapshot: Snapshot) -> list[str]:
    if snapshot.rocm:
        return list(pack("build-ck")(snapshot))
    return [uninstall(snapshot, "flash-attn")]


def _winget(snapshot: Snapshot, package: str, *arguments: str) -> str:
    return snapshot.shell.command("winget", "install", "--exact", "--id", package, *arguments)


def _linux_package(snapshot: Snapshot, need: str) -> list[str]:
    manager = next((name for name in LINUX_PACKAGES if name in snapshot.programs), "apt")
    names, release = LINUX_PACKAGES[manager], ".".join(snapshot.python.version.split(".")[:2])
    return [f"sudo {manager} {names['verb']} {names[need].format(release=release)}"]
