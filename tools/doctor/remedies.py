"""The commands that mend faults, written for one machine's Python and shell."""

from __future__ import annotations

import re

from ...system import packages, tritons
from . import rocm_lines
from .findings import Remedy
from .snapshot import Snapshot

TORCH_PACKAGES = ("torch", "torchvision", "torchaudio")
PYTORCH_INDEX = "https://download.pytorch.org/whl/"
TORCHVISION_AHEAD = 15  # torch 2.13 goes with torchvision 0.28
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


def reinstall(snapshot: Snapshot, *arguments: str) -> str:
    """Never an uninstall first: this way pip removes nothing until it has downloaded all that replaces it."""
    return install(snapshot, "--force-reinstall", *arguments)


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
    return _replace_torch(snapshot, "--index-url", PYTORCH_INDEX + ("cu126" if old else "cu130"), *TORCH_PACKAGES)


def install_radeon_torch(snapshot: Snapshot, arch: str | None) -> list[str]:
    """The very build again where it comes for any card, and else AMD's newest. Never an older one."""
    if rocm_lines.is_past_known(snapshot):
        return []
    device, source = f"[device-{arch or 'all'}]", rocm_lines.source_of(snapshot)
    pins = dict.fromkeys(TORCH_PACKAGES, "")
    if snapshot.torch and "+rocm" in snapshot.torch.version and source and source.multi_arch:
        versions, build = {**snapshot.packages, "torch": snapshot.torch.version}, _build(snapshot)
        pins |= {name: f"=={versions[name]}" for name in pins if versions.get(name, "").endswith(f"+{build}")}
    else:
        source = rocm_lines.NEWEST
        if arch and arch.startswith("gfx10"):  # Later ones go with a Triton that dropped these cards.
            pins["torch"] = "<2.15"
    requirements = (name + ("" if name == "torchaudio" else device) + pin for name, pin in pins.items())
    return _replace_torch(snapshot, *source.arguments, *requirements)


def add_device_wheels(snapshot: Snapshot) -> list[str]:
    """Where AMD's torch comes in parts. Pinned to the installed version, pip only adds those that are missing."""
    arch, source = radeon_arch(snapshot) or snapshot.log.arch, rocm_lines.source_of(snapshot)
    in_parts = any(name.startswith("amd-torch-device-") for name in snapshot.packages)
    if not (snapshot.torch and arch and source and in_parts):
        return []
    return [install(snapshot, *source.arguments, f"torch[device-{arch}]=={snapshot.torch.version}")]


def match_torchvision(snapshot: Snapshot) -> list[str]:
    match = re.fullmatch(r"2\.(\d+)\.(\d+)\+(.+)", snapshot.torch.version if snapshot.torch else "")
    if not match:
        return []
    pin = f"==0.{int(match[1]) + TORCHVISION_AHEAD}.{match[2]}+{match[3]}"
    if index := _pytorch_index(snapshot):
        return [reinstall(snapshot, "--no-deps", "--index-url", index, f"torchvision{pin}")]
    if not (source := rocm_lines.source_of(snapshot)):
        return []
    device = f"[device-{radeon_arch(snapshot) or 'all'}]" if source.multi_arch else ""
    return [install(snapshot, *source.arguments, f"torch=={match[0]}", f"torchvision{device}{pin}")]


def _build(snapshot: Snapshot) -> str:
    """Such as "cu130" or "rocm10.0.0"."""
    return snapshot.torch.version.partition("+")[2] if snapshot.torch else ""


def _pytorch_index(snapshot: Snapshot) -> str | None:
    """For a torch that came from PyTorch's own site."""
    build = _build(snapshot)
    return PYTORCH_INDEX + build if re.fullmatch(r"cu\d+|cpu|rocm\d+\.\d+", build) else None


def update_kitchen(snapshot: Snapshot) -> list[str]:
    wanted = (
        [f"comfy-kitchen=={snapshot.kitchen_wanted}"] if snapshot.kitchen_wanted else ["--upgrade", "comfy-kitchen"]
    )
    return [install(snapshot, "--no-deps", *wanted)]


def _replace_torch(snapshot: Snapshot, *arguments: str) -> list[str]:
    return [(reinstall if snapshot.torch else install)(snapshot, *arguments)]


def radeon_arch(snapshot: Snapshot) -> str | None:
    gpu = snapshot.card
    if gpu and gpu.arch.startswith("gfx"):
        return gpu.real_arch or gpu.arch
    return next((adapter.arch for adapter in snapshot.adapters if adapter.arch), None)


def _chosen_triton(snapshot: Snapshot) -> tuple[int, ...]:
    return tritons.release_for(filter(None, [snapshot.arch]))


def private_triton(snapshot: Snapshot) -> list[str]:
    chosen = _chosen_triton(snapshot)
    release = [] if chosen == tritons.PRIVATE_RELEASE else ["--release", packages.dotted(chosen)]
    return list(pack("private-triton", *release)(snapshot))


def triton_of_torch(snapshot: Snapshot) -> tuple[int, ...] | None:
    """The release that this torch goes with; None where that is unknown."""
    if snapshot.torchs_triton:
        return packages.release(snapshot.torchs_triton.rpartition("=")[2])
    return packages.triton_for_torch(snapshot.torch.version) if snapshot.torch else None


def install_triton(snapshot: Snapshot) -> list[str]:
    """The one that goes with torch, and the pack's own where its kernels cannot use that one."""
    private, wanted = private_triton(snapshot), triton_of_torch(snapshot)
    if snapshot.zluda or snapshot.log.zluda or not wanted:  # ZLUDA's Triton is a build of its own.
        return private
    only_stable = _chosen_triton(snapshot) == tritons.STABLE_ON_GFX10
    if snapshot.windows and only_stable:
        wanted, arguments = tritons.STABLE_ON_GFX10, [tritons.STABLE_WINDOWS_BUILD]
    elif snapshot.windows:
        if snapshot.rocm:  # No older triton-windows knows a Radeon.
            wanted = max(wanted, packages.OLDEST_TRITON)
        arguments = [packages.requirement("triton-windows", wanted)]
    elif not (arguments := _triton_for_linux(snapshot, wanted)):
        return private
    commands = [(reinstall if snapshot.tritons else install)(snapshot, "--no-deps", *arguments)]
    # All builds share one folder, so removing another damages this one, which then comes again from pip's cache.
    if others := [name for name in snapshot.tritons if name != re.split("[=~>]", arguments[-1])[0]]:
        commands += [uninstall(snapshot, *others), commands[0]]
    serves = wanted == tritons.STABLE_ON_GFX10 if only_stable else wanted >= packages.OLDEST_TRITON
    return commands if serves else commands + private


def _triton_for_linux(snapshot: Snapshot, wanted: tuple[int, ...]) -> list[str]:
    pinned, index = snapshot.torchs_triton, _pytorch_index(snapshot)
    if not snapshot.rocm:
        return [] if pinned and "+" in pinned else [pinned or packages.requirement("triton", wanted)]  # + is a nightly
    if index:
        return ["--index-url", index, pinned or packages.requirement("triton-rocm", wanted)]
    source = rocm_lines.source_of(snapshot)
    return [*source.arguments, pinned] if source and pinned else []


def install_rocm(snapshot: Snapshot) -> list[str]:
    """The SDK with its headers and compiler, at the version that torch needs."""
    if not (source := rocm_lines.source_of(snapshot)):
        return []
    requirement = f"rocm[libraries,devel]=={rocm_lines.rocm_version(snapshot)}"
    unpack = snapshot.shell.command(*snapshot.python.start, "-m", "rocm_sdk", "init")
    return [install(snapshot, *source.arguments, requirement), unpack]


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
    if snapshot.rocm and snapshot.vendor == "amd":
        return list(pack("build-ck")(snapshot))
    return [uninstall(snapshot, "flash-attn")]


def _winget(snapshot: Snapshot, package: str, *arguments: str) -> str:
    return snapshot.shell.command("winget", "install", "--exact", "--id", package, *arguments)


def _linux_package(snapshot: Snapshot, need: str) -> list[str]:
    manager = next((name for name in LINUX_PACKAGES if name in snapshot.programs), "apt")
    names, release = LINUX_PACKAGES[manager], ".".join(snapshot.python.version.split(".")[:2])
    return [f"sudo {manager} {names['verb']} {names[need].format(release=release)}"]
