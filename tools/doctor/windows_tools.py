"""Microsoft's part of the toolchain: MSVC, the Windows SDK, the Visual C++ runtime and the system's settings."""

from __future__ import annotations

import struct
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ...system.errors import UserError
from ...system.rocm_sdks import newest_first
from .programs import ask

RUNTIME_LIBRARIES = ("msvcp140.dll", "vcruntime140.dll", "vcruntime140_1.dll")
_FIXED_FILE_INFO = struct.pack("<II", 0xFEEF04BD, 0x10000)  # opens the version record of a DLL


@dataclass(frozen=True)
class Msvc:
    version: str  # of the toolset: 14.43 is the compiler 19.43
    tools: str  # the folder of cl.exe and link.exe
    vcvars: str


@dataclass(frozen=True)
class Library:
    path: str
    version: tuple[int, int] | None  # None if the file is missing


@dataclass(frozen=True)
class WindowsTools:
    msvc: Msvc | None = None
    windows_sdk: str | None = None
    runtime: tuple[Library, ...] = ()  # the copies that this Python would load
    system_folder: str = r"C:\Windows\System32"
    long_paths: bool = False
    code_page: str = "65001"


def find_windows_tools(environment: Mapping[str, str], python_folders: Iterable[Path]) -> WindowsTools:
    system_folder = Path(environment.get("SYSTEMROOT", r"C:\Windows"), "System32")
    return WindowsTools(
        msvc=_find_msvc(environment),
        windows_sdk=_find_windows_sdk(environment),
        runtime=tuple(_loaded_copy(name, [*python_folders, system_folder]) for name in RUNTIME_LIBRARIES),
        system_folder=str(system_folder),
        long_paths=_registry(r"SYSTEM\CurrentControlSet\Control\FileSystem", "LongPathsEnabled") == "1",
        code_page=_registry(r"SYSTEM\CurrentControlSet\Control\Nls\CodePage", "ACP"),
    )


def developer_environment(msvc: Msvc) -> dict[str, str]:
    """The variables of Visual Studio's x64 prompt."""
    # /u makes `set` write UTF-16, which holds any path; /s takes the rest as it is, quotes included.
    answer = ask(f'cmd /d /u /s /c ""{msvc.vcvars}" >nul 2>&1 && set"', timeout=120, encoding="utf-16-le")
    variables = parse_variables(answer.text)
    if not answer.ok or "INCLUDE" not in variables:
        raise UserError(f"{msvc.vcvars} failed. Run it in cmd to see why, or repair Visual Studio's C++ tools.")
    return variables


def parse_variables(listing: str) -> dict[str, str]:
    pairs = (line.partition("=") for line in listing.split("\n"))
    return {name.upper(): value for name, equals, value in pairs if name and equals}


def _program_folders(environment: Mapping[str, str]) -> list[Path]:
    return [Path(environment[name]) for name in ("PROGRAMFILES(X86)", "PROGRAMFILES") if environment.get(name)]


def _visual_c_folders(environment: Mapping[str, str]) -> Iterator[Path]:
    for programs in _program_folders(environment):
        studio = programs / "Microsoft Visual Studio"
        yield from studio.glob("*/*/VC")
        # Only vswhere knows of an installation on another drive.
        vswhere = studio / "Installer/vswhere.exe"
        query = [str(vswhere), "-prerelease", "-products", "*", "-utf8", "-property", "installationPath"]
        answer = ask(query, encoding="utf-8")
        yield from (Path(line, "VC") for line in answer.text.splitlines() if answer.ok)


def _find_msvc(environment: Mapping[str, str]) -> Msvc | None:
    prompt = environment.get("VCINSTALLDIR")  # The user chose this one, by opening its prompt.
    for folders in ([Path(prompt)] if prompt else [], _visual_c_folders(environment)):
        for toolset in newest_first(toolset for folder in folders for toolset in folder.glob("Tools/MSVC/*")):
            tools = toolset / "bin/Hostx64/x64"
            if (tools / "cl.exe").is_file() and (toolset / "include/vcruntime.h").is_file():
                return Msvc(toolset.name, str(tools), str(toolset.parents[2] / "Auxiliary/Build/vcvars64.bat"))
    return None


def _find_windows_sdk(environment: Mapping[str, str]) -> str | None:
    registered = _registry(r"SOFTWARE\WOW6432Node\Microsoft\Microsoft SDKs\Windows\v10.0", "InstallationFolder")
    roots = [Path(root) for root in (environment.get("WINDOWSSDKDIR"), registered) if root]
    roots += [programs / "Windows Kits/10" for programs in _program_folders(environment)]
    versions = newest_first(header.parents[1] for root in roots for header in root.glob("Include/*/ucrt/stdlib.h"))
    return versions[0].name if versions else None


def _loaded_copy(name: str, folders: list[Path]) -> Library:
    for folder in folders:
        try:
            data = (folder / name).read_bytes()
        except OSError:
            continue
        record = data.partition(_FIXED_FILE_INFO)[2][:4].ljust(4, b"\0")
        minor, major = struct.unpack("<HH", record)
        return Library(str(folder / name), (major, minor))
    return Library(str(folders[-1] / name), None)


def _registry(key: str, name: str) -> str:
    if sys.platform == "win32":
        import winreg

        try:
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key) as handle:
                return str(winreg.QueryValueEx(handle, name)[0])
        except OSError:
            pass
    return ""
