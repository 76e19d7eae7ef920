"""What is installed in this Python, read from its files: importing a broken torch or Triton can kill the process."""

from __future__ import annotations

import contextlib
import importlib.util
import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

# To 2.13, the table in triton-windows' README. 2.14 is from torch's own requirement on Linux.
TRITON_FOR_TORCH = {
    (2, 4): (3, 1),
    (2, 5): (3, 1),
    (2, 6): (3, 2),
    (2, 7): (3, 3),
    (2, 8): (3, 4),
    (2, 9): (3, 5),
    (2, 10): (3, 6),
    (2, 11): (3, 6),
    (2, 12): (3, 7),
    (2, 13): (3, 7),
    (2, 14): (3, 8),
}
OLDEST_TRITON = (3, 6)
TORCH_ONE_BEHIND = (2, 9)  # Its own Triton is too old for the kernels, and it loads beside the next.
# Each of these unpacks into the one folder `triton`.
TRITON_DISTRIBUTIONS = (
    "triton",
    "triton-windows",
    "triton-rocm",
    "amd-triton",
    "pytorch-triton",
    "pytorch-triton-rocm",
    "triton-xpu",
    "pytorch-triton-xpu",
)


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None = None
    hip: str | None = None


def release(version: str) -> tuple[int, ...]:
    """(2, 10) from "2.10.0a0+rocm7.1", and () from what is no version."""
    match = re.match(r"(\d+)\.(\d+)", version)
    return (int(match[1]), int(match[2])) if match else ()


def dotted(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


def triton_for_torch(torch_version: str) -> tuple[int, ...] | None:
    """The Triton release that this torch's own compiler wants; None where that is unknown."""
    return next((triton for torch, triton in TRITON_FOR_TORCH.items() if torch == release(torch_version)), None)


def triton_requirement(torch_version: str) -> str | None:
    """What to install beside this torch, such as "triton-windows>=3.6,<3.7"; None where the match is unknown."""
    wanted = OLDEST_TRITON if release(torch_version) == TORCH_ONE_BEHIND else triton_for_torch(torch_version)
    return requirement("triton-windows", wanted) if wanted else None


def requirement(distribution: str, wanted: tuple[int, ...]) -> str:
    return f"{distribution}>={wanted[0]}.{wanted[1]},<{wanted[0]}.{wanted[1] + 1}"


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def triton_that_torch_requires() -> str | None:
    """Such as "triton~=3.8.0". AMD's builds can go with another release than PyPI's of the same number."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        for line in metadata.requires("torch") or ():
            match = re.match(r"([\w-]+) *\(?([=~]=[\w.+]+)", line)
            if match and match[1] in TRITON_DISTRIBUTIONS and "extra" not in line:
                return match[1] + match[2]
    return None


def installed_versions() -> dict[str, str]:
    """Every distribution, by its name in lower case with hyphens."""
    versions: dict[str, str] = {}
    for distribution in metadata.distributions():
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):  # An interrupted pip leaves stumps.
            fields = distribution.metadata
            versions.setdefault(re.sub(r"[-_.]+", "-", fields["Name"]).lower(), fields["Version"])
    return versions


def installed_tritons() -> dict[str, str]:
    return {name: version for name in TRITON_DISTRIBUTIONS if (version := installed_version(name))}


def module_path(name: str) -> Path | None:
    """The folder of a top-level package, or the file of a module, without importing it."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    if spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations)))
    return Path(spec.origin) if spec.origin else None


def file_mentions(path: Path, text: str) -> bool:
    """Tells what a package can do by its source, where versions differ between publishers."""
    try:
        return text.encode() in path.read_bytes()
    except OSError:
        return False


def torch_build() -> TorchBuild | None:
    """What torch says of itself in its version.py; None where there is no torch."""
    folder = module_path("torch")
    if folder is None:
        return None
    try:
        source = (folder / "version.py").read_text(encoding="utf-8", errors="replace")
    except OSError:
        source = ""
    values = dict(re.findall(r"""^(\w+)[^=\n]*= *['"]([^'"\n]+)['"]""", source, re.MULTILINE))
    version = values.get("__version__") or installed_version("torch") or "unknown"
    return TorchBuild(version, values.get("cuda"), values.get("hip"))
