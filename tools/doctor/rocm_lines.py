"""Where AMD publishes each line of ROCm for pip. The facts are from TheRock's RELEASES.md and release workflows."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ...system.packages import release
from .snapshot import Snapshot

AMD_PAGE = "https://rocm.docs.amd.com/projects/ai-ecosystem/en/latest/frameworks/pytorch/install.html"
NEWEST_MAJOR = 10
FIRST_FROM_THEROCK, FIRST_MULTI_ARCH, LAST_ON_OLD_INDEX = (7, 9), (7, 13), (7, 14)
LAST_NIGHT_ON_OLD_INDEX = "20260822"
_OLD_STABLE, _OLD_NIGHTLY = "https://repo.amd.com/rocm/", "https://rocm.nightlies.amd.com/"
_FAMILY_PACKAGE = "rocm-sdk-libraries-"  # Older releases have one index for each family, such as gfx110X-all.


@dataclass(frozen=True)
class Source:
    url: str
    option: str = "--index-url"
    multi_arch: bool = True  # Its packages take an extra that names the card.

    @property
    def arguments(self) -> tuple[str, str]:
        return self.option, self.url


NEWEST = Source("https://stable.repo.amd.com/rocm/whl-next/")
NEWEST_NIGHTLY = Source("https://nightly.repo.amd.com/rocm/whl-next/")
WINDOWS_7_2_1 = Source("https://repo.radeon.com/rocm/windows/rocm-rel-7.2.1/", "--find-links", multi_arch=False)


def rocm_version(snapshot: Snapshot) -> str:
    """Of the pip packages that torch needs; "" for a torch that needs none."""
    match = re.search(r"\+rocm(\d+\.\d+\.\d\w*)", snapshot.torch.version if snapshot.torch else "")
    return match[1] if match else snapshot.packages.get("rocm", "") if snapshot.pip_sdk else ""


def source_of(snapshot: Snapshot) -> Source | None:
    """None for a line that we do not know: a guess could name an index that lacks it."""
    version = rocm_version(snapshot)
    match, line = re.fullmatch(r"\d+\.\d+\.\d+(?:a(\d{8}))?", version), release(version)
    if version == "7.2.1" and snapshot.windows:
        return WINDOWS_7_2_1
    if not match or line < FIRST_FROM_THEROCK or line[0] > NEWEST_MAJOR:
        return None
    night = match[1]
    if night and night > LAST_NIGHT_ON_OLD_INDEX:
        return NEWEST_NIGHTLY
    if not night and line > LAST_ON_OLD_INDEX:
        return NEWEST if line[0] == NEWEST_MAJOR else None
    host = _OLD_NIGHTLY if night else _OLD_STABLE
    family = next((name for name in snapshot.packages if name.startswith(f"{_FAMILY_PACKAGE}gfx")), None)
    if family and line[0] < NEWEST_MAJOR:
        folder = family.removeprefix(_FAMILY_PACKAGE).replace("x-", "X-")
        return Source(f"{host}{'v2' if night else 'whl'}/{folder}/", multi_arch=False)
    return Source(f"{host}whl-multi-arch/") if line >= FIRST_MULTI_ARCH else None


def is_past_known(snapshot: Snapshot) -> bool:
    """Then the newest torch that we know of would be a step back."""
    return source_of(snapshot) is None and release(rocm_version(snapshot)) > LAST_ON_OLD_INDEX
