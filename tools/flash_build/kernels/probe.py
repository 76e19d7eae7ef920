"""Asks the compiler how a kernel is started. Constants are added to its source, and read back from its listing."""

from __future__ import annotations

import re

from ....kernels.composable.code_objects import GRID_AXES, MEMBERS, CodeObject
from .instances import Instance
from .source import Unfit

# Members that turn on what diffusion has no use for, and that a launch leaves at zero.
UNUSED_MEMBERS = {"cu_seqlen_q_ptr", "cu_seqlen_k_ptr", "sink_ptr", "num_head_q_total", "head_start"}
FILE_NAME = "launch-probe"  # as the compiler's complaints give it
GRID_SAMPLE = dict(zip((2, 3, 5), GRID_AXES, strict=True))  # Where each count turns up tells its axis.
_SOURCE = """
#line 1 "@FILE@"
#include <type_traits>
namespace probe {
using Kernel = ::@KERNEL@;
using Tile = Kernel::FmhaPipeline;
using Argument = Kernel::Kargs;

struct Names { char text[2048]; int length; };
constexpr void note(Names&, ...) {}
template <class Value>
constexpr void note(Names& names, const char*, const char*, const char*, const char* name, const Value&) {
    while (*name) names.text[names.length++] = *name++;
    names.text[names.length++] = ' ';
}
constexpr Names names() {
    Names found{};
    Argument blank{};
    __builtin_dump_struct(&blank, note, found);
    return found;
}

template <class T>
constexpr int code = std::is_pointer_v<T> ? 'Q' : std::is_same_v<T, int> ? 'i' : std::is_same_v<T, float> ? 'f' : '?';
struct Member { int offset, code; };
struct Launch { int bytes, threads, block_m, query_multiple, key_multiple, x, y, z; };
constexpr auto grid = Kernel::GridSize(2, 3, 5 * Tile::kM0, Tile::kN1);

#define TELL(type, name) extern "C" __attribute__((used, device)) const type probe_##name
#define MEMBER(name) TELL(Member, name){__builtin_offsetof(Argument, name), code<decltype(Argument::name)>};
TELL(Names, names) = names();
TELL(Launch, launch){sizeof(Argument), Kernel::kBlockSize, Tile::kM0, Kernel::kPadSeqLenQ ? 1 : Tile::kM0,
                     Kernel::kPadSeqLenK ? 1 : Tile::kN0, grid.x, grid.y, grid.z};
@MEMBERS@
}
"""


def with_probe(generated: str) -> str:
    kernel = re.search(r"using (fmha_kernel\w*) =", generated)
    if kernel is None:
        raise Unfit("its generated files name no fmha_kernel")
    members = "\n".join(f"MEMBER({name})" for name in MEMBERS)
    return generated + _SOURCE.replace("@FILE@", FILE_NAME).replace("@KERNEL@", kernel[1]).replace("@MEMBERS@", members)


def complaint(log: str) -> str | None:
    """The compiler's first error in the probe."""
    match = re.search(rf"^{FILE_NAME}\W[^\n]*?error: ([^\n]{{0,200}})", log, re.MULTILINE)
    return match[1].strip() if match else None


def read(instance: Instance, listing: str, image: bytes, origin: str) -> CodeObject:
    """Raises Unfit for a kernel that a launch would start with wrong arguments."""
    told = re.search(r'^probe_names:\s+\.asci[iz]\s+"([\w ]*)', listing, re.MULTILINE)
    if odd := (set(told[1].split() if told else ()) - UNUSED_MEMBERS) ^ set(MEMBERS):
        raise Unfit(f"the pack does not know what to pass its kernels as {', '.join(sorted(odd))}")
    members = {name: _numbers(listing, name) for name in MEMBERS}
    if retyped := [name for name, (_, code) in members.items() if chr(code) != MEMBERS[name]]:
        raise Unfit(f"its kernels take {', '.join(retyped)} as another type than the pack passes")
    size, threads, block_m, query_multiple, key_multiple, *grid = _numbers(listing, "launch")
    if sorted(grid) != sorted(GRID_SAMPLE):
        raise Unfit("its grid is not one of batches, heads and tiles of queries")
    return CodeObject(
        dtype=instance.dtype,
        head_size=instance.head_size,
        name=_kernel_name(listing, size),
        image=image,
        threads=threads,
        block_m=block_m,
        query_multiple=query_multiple,
        key_multiple=key_multiple,
        grid=[GRID_SAMPLE[count] for count in grid],
        offsets={name: offset for name, (offset, _) in members.items()},
        argument_bytes=size,
        origin=origin,
    )


def _kernel_name(listing: str, argument_bytes: int) -> str:
    """Of the one kernel that takes the argument. Headers may bring others along."""
    kernels = listing.partition("\namdhsa.kernels:")[2].split("\n  - ")
    names = [
        name
        for kernel in kernels
        if re.findall(r"\.size: +(\d+)\s+\.value_kind: +(?!hidden)(\w+)", kernel) == [(str(argument_bytes), "by_value")]
        for name in re.findall(r"\.symbol: +(\S+)\.kd", kernel)
    ]
    if len(names) != 1:
        raise Unfit("its files do not each hold one kernel that takes one argument")
    return names[0]


def _numbers(listing: str, name: str) -> list[int]:
    lines = listing.partition(f"\nprobe_{name}:")[2].partition(".size")[0]
    return [int(number) for number in re.findall(r"\.long\s+(\d+)", lines)]
