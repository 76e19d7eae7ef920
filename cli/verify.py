"""`attention-pack verify`: compile a GPU family's config for a named target, and report what each tile needs."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from ..kernels import MAX_WIDE_HEAD_SIZE
from ..kernels.configs import config, config_file
from ..system import gpu, tritons
from ..system.command import pack_command
from ..system.errors import UserError
from ..system.jobs import default_jobs
from ..tools.verify import compiling as verify
from ..tools.verify.cases import Case, plan_cases, unsupported
from .progress import redraw_seconds

REPORT_VERSION = 1
MOST_DEFAULT_JOBS = 8
MOST_JOBS = 64
COLUMNS = ("kernel", "head", "tile", "calls", "shared KiB", "registers", "spills", "occupancy", "matrix instructions")


@dataclass
class Target:
    gpu: gpu.Gpu
    config: config.Config
    cases: list[Case]
    unsupported: dict[str, str]  # kernel -> why
    refusal: str | None  # why this Triton compiles nothing for it
    outcomes: list[verify.Outcome] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        nargs="+",
        action="extend",
        help="targets such as gfx1100 or sm89, families such as rdna3, or all (default: this machine's GPUs)",
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="check this config file, not the shipped one")
    parser.add_argument("--kernel", nargs="+", action="extend", choices=config.KERNELS, help="only these kernels")
    parser.add_argument("--head-size", nargs="+", action="extend", type=int, metavar="N", help="only these head sizes")
    parser.add_argument("--quick", action="store_true", help="compile each tile in some dtypes and masks, not in all")
    parser.add_argument("--jobs", type=int, metavar="N", help="compilers to run at once (default: one per core, to 8)")


def run(args: argparse.Namespace) -> int:
    jobs = default_jobs(MOST_DEFAULT_JOBS) if args.jobs is None else args.jobs
    if not 1 <= jobs <= MOST_JOBS:
        raise UserError(f"--jobs must be from 1 to {MOST_JOBS}, not {jobs}.")
    if wrong := [size for size in args.head_size or () if not 1 <= size <= MAX_WIDE_HEAD_SIZE]:
        raise UserError(f"--head-size must be from 1 to {MAX_WIDE_HEAD_SIZE}, not {wrong[0]}.")
    own_config = config_file.read(args.config) if args.config else None
    names = [name.strip().lower() for words in args.arch or () for name in words.split(",")]
    gpus = _named_gpus(names or ([own_config.family] if own_config else _local_targets()))
    if not tritons.present():
        raise UserError(f"Triton is not installed. {gpu.private_triton_advice()}.")
    targets = [_plan(target, own_config, args) for target in gpus]

    _compile(targets, jobs)
    faults = sum(len(outcome.faults) for target in targets for outcome in target.outcomes)
    if "all" not in names:  # "All" means all that this Triton has.
        faults += sum(target.refusal is not None for target in targets)
    if args.json:
        report = {
            "version": REPORT_VERSION,
            "triton": _triton_version(gpus[0]),
            "faults": faults,
            "targets": list(map(_to_json, targets)),
        }
        print(json.dumps(report, indent=2))
    else:
        for target in targets:
            print("\n".join(_to_lines(target)), end="\n\n")
        calls = sum(len(target.outcomes) for target in targets)
        print(f"{_count(calls, 'call')} compiled and none run: {_count(faults, 'fault') if faults else 'no faults'}.")
    return 1 if faults else 0


def _named_gpus(names: Iterable[str]) -> list[gpu.Gpu]:
    groups = {**verify.TARGETS, "all": tuple(itertools.chain(*verify.TARGETS.values()))}
    arches = (arch for name in names for arch in groups.get(name.replace(".", "_"), (name,)))
    return list(dict.fromkeys(map(gpu.named, arches)))


def _local_targets() -> list[str]:
    import torch

    found = [gpu.detect(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    names = [card.family if card.arch == gpu.UNKNOWN else card.arch for card in found]
    if not names:
        raise UserError("There is no GPU here. Name a target, such as `--arch gfx1100`, or use `--arch all`.")
    return names


def _triton_version(target: gpu.Gpu) -> str:
    return (tritons.serving(target) or tritons.present()[-1]).version


def _plan(target: gpu.Gpu, own_config: config.Config | None, args: argparse.Namespace) -> Target:
    chosen = own_config or config_file.load(target.family)
    if chosen.family != target.family:
        raise UserError(
            f"{args.config}: family: the file is for {chosen.family}, but {target.arch} is {target.family}. "
            "Name another --arch, or none."
        )
    kernels = list(dict.fromkeys(args.kernel or config.KERNELS))
    refusal = tritons.refusal(target) or _why_foreign(target)
    cases = [] if refusal else plan_cases(target, chosen, kernels, set(args.head_size or ()), args.quick)
    return Target(target, chosen, cases, unsupported(chosen, kernels), refusal)


def _why_foreign(target: gpu.Gpu) -> str | None:
    """A mistyped name fails every compile alike, so one plain call is enough to tell."""
    if target.family != gpu.UNKNOWN or target.arch in verify.TARGETS[gpu.UNKNOWN]:
        return None
    plainest = plan_cases(target, config_file.load(gpu.UNKNOWN), ["fa2"])[0]
    (outcome,) = verify.check([(target, plainest)], jobs=1)
    if outcome.kernels:
        return None
    return (
        f"{target.arch} is in no known family, and this Triton fails on it ({outcome.faults[0]}). "
        f"Check the name; `{pack_command('doctor')}` shows yours. A new card may need a newer Triton."
    )


def _compile(targets: Sequence[Target], jobs: int) -> None:
    work = [(target.gpu, case) for target in targets for case in target.cases]
    by_arch = {target.gpu.arch: target for target in targets}
    outcomes = verify.check(work, jobs)
    for outcome in tqdm(outcomes, f"Compiling, {jobs} at a time", len(work), unit="call", mininterval=redraw_seconds()):
        by_arch[outcome.arch].outcomes.append(outcome)


def _to_json(target: Target) -> dict[str, object]:
    return {
        "arch": target.gpu.arch,
        "family": target.gpu.family,
        "evidence": target.config.evidence,
        "shared_memory_limit": target.gpu.shared_memory,
        "refusal": target.refusal,
        "unsupported": target.unsupported,
        "calls": [dataclasses.asdict(outcome) for outcome in target.outcomes],
    }


def _to_lines(target: Target) -> list[str]:
    lines = [f"{target.gpu.arch} ({target.gpu.family}), Triton {_triton_version(target.gpu)}"]
    if target.refusal:
        return [*lines, f"Not compiled: {target.refusal}"]
    if rows := _rows(target):
        widths = [max(map(len, column)) for column in zip(COLUMNS, *rows, strict=True)]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (COLUMNS, *rows)]
        lines.append("* first choice. Each figure is the worst of its calls. Occupancy is in waves per SIMD.")
    lines += [f"{kernel} is unsupported: {why}" for kernel, why in target.unsupported.items()]
    return lines + [f"FAULT: {outcome.case}: {fault}" for outcome in target.outcomes for fault in outcome.faults]


def _rows(target: Target) -> list[tuple[str, ...]]:
    """One row per tile and head size, then one per preparation kernel."""
    tiles: dict[tuple[str, str, str], list[verify.Resources]] = {}
    preparation: dict[tuple[str, str, str], list[verify.Resources]] = {}
    for outcome in target.outcomes:
        case = outcome.case
        label = (case.kernel, str(case.head_size), f"{case.tile}{' *' * case.first_choice}")
        main = 2 if case.is_wide else 1
        tiles.setdefault(label, []).extend(outcome.kernels[-main:])
        for kernel in outcome.kernels[:-main]:
            preparation.setdefault(("prepare", "", kernel.name), []).append(kernel)
    return [(*label, *_worst(kernels, target.gpu)) for label, kernels in {**tiles, **preparation}.items()]


def _worst(kernels: Sequence[verify.Resources], target: gpu.Gpu) -> tuple[str, ...]:
    if not kernels:
        return ("0", "", "", "", "", "did not compile")
    registers, spills, occupancy = (
        [value for kernel in kernels if (value := getattr(kernel, name)) is not None]
        for name in ("registers", "spills", "occupancy")
    )
    return (
        str(len(kernels)),
        f"{max(kernel.shared_memory for kernel in kernels) / gpu.KIB:.3g} of {target.shared_memory // gpu.KIB}",
        str(max(registers, default="?")),
        str(max(spills, default="?")),
        f"{min(occupancy):g}" if occupancy else "?",
        " ".join(sorted({name for kernel in kernels for name in kernel.matrix_instructions})) or "none",
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
