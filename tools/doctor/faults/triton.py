"""Faults of the Triton package and its cache."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ....system import packages
from ....system.gpu import FIRST_TRITON_WITHOUT_GFX10, Gpu, card_refusal, triton_refusal
from ....system.tritons import STABLE_ON_GFX10, at_risk_from_int8, is_stable
from .. import remedies
from ..findings import NOTE, WARNING, Fault, Finding, Sign
from ..snapshot import Snapshot

# Below the cache come a 52-character hash, a temporary folder of about 52, and a file named after the kernel.
LONGEST_CACHE_PATH = 260 - 52 - 52 - 60
_PRIVATE = "Give the pack's kernels a Triton of their own. That changes neither torch nor the installed Triton."


def _install_the_match(snapshot: Snapshot) -> str:
    if remedies.install_triton(snapshot) != remedies.private_triton(snapshot):
        return "Close ComfyUI, and install the one Triton that goes with this torch and card."
    return f"The pack does not know which Triton goes with this torch: take it from where torch came. {_PRIVATE}"


MISSING = Fault(
    "triton-missing",
    "Triton is not installed",
    "The pack's kernels, SageAttention and torch.compile need it. On Windows its package is triton-windows.",
    _install_the_match,
    remedies.install_triton,
    (
        Sign("No module named 'triton'"),
        Sign("Cannot find a working triton installation"),
        Sign("No matching distribution found for triton", r"triton($|[^-])"),
    ),
)
SEVERAL = Fault(
    "triton-several",
    "More than one Triton is installed",
    "They share one folder, so their files are mixed.",
    _install_the_match,
    remedies.install_triton,
    (Sign("from 'triton._C.libtriton'", "cannot import name"), Sign("No module named 'triton._C")),
)
NOT_FOR_WINDOWS = Fault(
    "triton-not-for-windows",
    "This Triton is not the Windows build",
    "The package `triton` is for Linux, or an old unofficial build.",
    _install_the_match,
    remedies.install_triton,
)
TOO_OLD = Fault(
    "triton-too-old",
    "Triton is too old for the pack's kernels",
    "They need 3.6 or later, and 3.9 on gfx1170 and gfx1171.",
    _PRIVATE,
    remedies.private_triton,
)
TOO_NEW = Fault(
    "triton-too-new",
    "This Triton cannot compile for the card",
    "Triton 3.9 dropped RDNA1 and RDNA2.",
    _PRIVATE + " Other packages need Triton 3.8 or earlier on this card.",
    remedies.private_triton,
    (Sign("unsupported target: 'gfx10"),),
    gives_way_to=("triton-wrong-target",),
)
MAY_FREEZE = Fault(
    "triton-may-freeze",
    "INT8 attention is held back on this card",
    "With any Triton but 3.6, INT8 kernels are reported to freeze an RX 6000 until the PC is reset. So auto_quantized, "
    "the tuner, the benchmark and the doctor leave them out.",
    _PRIVATE,
    remedies.private_triton,
    severity=WARNING,
)
CARD_UNSUPPORTED = Fault(
    "card-unsupported",
    "The pack's kernels do not run on this card",
    "No release of Triton compiles them for it.",
    "Choose auto in the selector, which uses PyTorch's attention here.",
    severity=NOTE,
)
MISMATCH = Fault(
    "triton-mismatch",
    "Triton does not match torch",
    "Each torch release is made for one Triton release. With another, torch.compile can fail. The pack's kernels do "
    "not mind.",
    "Only if you compile models: close ComfyUI, and install the Triton that goes with this torch.",
    remedies.install_triton,
    (Sign("cannot import name 'AttrsDescriptor'"), Sign("cannot import name 'triton_key'")),
    NOTE,
)
MATCH_UNKNOWN = Fault(
    "triton-match-unknown",
    "Whether Triton matches torch is unknown",
    "This torch is not in the pack's table.",
    "Go by the backends' results.",
    severity=NOTE,
)
BROKEN = Fault(
    "triton-broken",
    "Triton does not start",
    "It failed on import.",
    ("Mend the other errors in this report first. If there are none:", _install_the_match),
    remedies.install_triton,
    (Sign("'triton' is not a package"),),
)
INTERPRETING = Fault(
    "triton-interpreting",
    "Triton runs its kernels on the CPU",
    "TRITON_INTERPRET is set, which is for tests and thousands of times slower.",
    "Remove it, here and in the script that starts ComfyUI.",
    remedies.setting("TRITON_INTERPRET", None),
    severity=WARNING,
)
OUTDATED_USER = Fault(
    "triton-ops-removed",
    "A package needs a part of Triton that is gone",
    "triton.ops was removed. The package that asks for it is nearly always an old bitsandbytes.",
    "Update the package that the traceback names.",
    lambda snapshot: [remedies.install(snapshot, "--upgrade", "--no-deps", "bitsandbytes")],
    (Sign("No module named 'triton.ops'"),),
)
STALE_CACHE = Fault(
    "cache-stale",
    "Triton's cache is stale",
    "It holds files that are damaged, or that another Python, compiler or driver made.",
    "Close ComfyUI and start with an empty cache. Kernels compile once more.",
    remedies.clear_cache,
    (
        Sign("DLL load failed while importing cuda_utils"),
        Sign("DLL load failed while importing hip_utils"),
        Sign("DLL load failed while importing __triton_launcher"),
        Sign("PY_SSIZE_T_CLEAN macro must be defined"),
    ),
)
UNWRITABLE_CACHE = Fault(
    "cache-unwritable",
    "Triton cannot write its cache",
    "The folder is on a drive that is gone, or this user may not write there.",
    "Point it elsewhere, here and in the script that starts ComfyUI.",
    remedies.move_cache,
    (Sign("PermissionError", r"[\\/]\.triton\b"),),
)
LONG_CACHE_PATH = Fault(
    "cache-path-too-long",
    "Paths in Triton's cache are too long for Windows",
    "Windows stops at 260 characters unless long paths are turned on.",
    "Run the first command as administrator and restart Windows, or set the second where ComfyUI starts.",
    lambda snapshot: remedies.allow_long_paths(snapshot) + remedies.move_cache(snapshot),
    (Sign("FileNotFoundError", r"(?=.*[A-Z]:\\)(?=.*(torchinductor_|\.triton\\))[^']*'[^']{250}"),),
)


def check(snapshot: Snapshot) -> Iterator[Finding]:
    if snapshot.torch is None or not (snapshot.gpu or snapshot.adapters):
        return
    yield from _check_for_our_kernels(snapshot)
    if snapshot.triton:
        yield from _check_installed(snapshot, snapshot.torch.version)
    elif not snapshot.private_triton:
        return
    if snapshot.environment.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y"):
        yield INTERPRETING.found(snapshot)
    cache, tools = snapshot.cache, snapshot.windows_tools
    if not cache.writable:
        yield UNWRITABLE_CACHE.found(snapshot, cache.path)
    elif tools and not (tools.long_paths or cache.takes_long_paths) and len(cache.path) > LONGEST_CACHE_PATH:
        yield LONG_CACHE_PATH.found(snapshot, f"{cache.path} has {len(cache.path)} characters")
    elif snapshot.trials and (backend := snapshot.trials.cured_by_empty_cache):
        yield STALE_CACHE.found(snapshot, f"{backend} fails with {cache.path}, and works with an empty cache")


def _check_for_our_kernels(snapshot: Snapshot) -> Iterator[Finding]:
    gpu = snapshot.card
    versions = list(filter(None, [next(iter(snapshot.tritons.values()), ""), snapshot.private_triton]))
    seen = f"Triton {' and '.join(versions)}" + (f", on {gpu.arch}" if gpu else "")
    if gpu and gpu.arch.startswith("gfx") and (reason := card_refusal(gpu)):
        yield CARD_UNSUPPORTED.found(snapshot, reason)
    elif not snapshot.triton and not snapshot.private_triton:
        yield replace(MISSING.found(snapshot, "", remedies.private_triton(snapshot)), fix=_PRIVATE)
    elif versions and all(_refused(gpu, version) for version in versions):
        too_new = packages.release(versions[0]) >= FIRST_TRITON_WITHOUT_GFX10
        yield (TOO_NEW if too_new else TOO_OLD).found(snapshot, seen)
    elif gpu and versions and not any(is_stable(gpu, version) for version in versions):
        yield MAY_FREEZE.found(snapshot, seen)


def _refused(gpu: Gpu | None, version: str) -> bool:
    return bool(triton_refusal(gpu, version)) if gpu else packages.release(version) < packages.OLDEST_TRITON


def _check_installed(snapshot: Snapshot, torch: str) -> Iterator[Finding]:
    tritons = snapshot.tritons
    seen = ", ".join(f"{name} {version}" for name, version in {**tritons, "torch": torch}.items())
    installed, wanted = packages.release(next(iter(tritons.values()), "")), remedies.triton_of_torch(snapshot)
    if snapshot.zluda or not installed:  # ZLUDA's installer brings a Triton of its own, which is to stay.
        return
    if len(tritons) > 1:
        yield SEVERAL.found(snapshot, seen)
    # AMD's own Windows builds have this name too, so one that starts is left alone.
    elif snapshot.windows and "triton" in tritons and snapshot.trials and snapshot.trials.triton_error:
        yield NOT_FOR_WINDOWS.found(snapshot, seen)
    elif wanted is None:
        yield MATCH_UNKNOWN.found(snapshot, seen)
    # With an older torch, a newer Triton is what the pack's own install brings.
    elif installed not in (wanted, max(wanted, packages.OLDEST_TRITON)) and not _only_stable_one(snapshot, installed):
        yield MISMATCH.found(snapshot, f"{seen}, which goes with Triton {wanted[0]}.{wanted[1]}")


def _only_stable_one(snapshot: Snapshot, installed: tuple[int, ...]) -> bool:
    return bool(snapshot.gpu and at_risk_from_int8(snapshot.gpu)) and installed == STABLE_ON_GFX10
