"""The stored kernels. The sample is of version 1, and is never edited."""

import json
import struct
from pathlib import Path

import pytest

from attention_pack.kernels.composable import code_objects

SAMPLE = Path(__file__).parent / "samples" / "composable-kernel-v1.json"


def opened(**changes):
    document = json.loads(SAMPLE.read_text(encoding="utf-8"))
    document["entries"]["gfx1201"][0].update(changes)
    store = code_objects.store()
    store.path.parent.mkdir(parents=True, exist_ok=True)
    store.path.write_text(json.dumps(document), encoding="utf-8")
    return store.entries()


def test_version_1_opens_and_each_value_goes_to_its_members_offset():
    (kernel,) = opened()["gfx1201"].by_variant["fp16-64"]
    assert (kernel.image, kernel.threads, kernel.block_m) == (b"in place of a code object", 128, 64)
    argument = kernel.argument(range(1, len(code_objects.MEMBERS) + 1))
    assert (len(argument), argument[:8]) == (136, bytes(8))
    for value, (name, code) in enumerate(code_objects.MEMBERS.items(), 1):
        assert struct.unpack_from(code, argument, kernel.offsets[name]) == (value,)


@pytest.mark.parametrize(
    "damage",
    [
        {"image": "eJzLzAMAAUIA2Q=="},  # with a wrong checksum
        {"offsets": dict.fromkeys(code_objects.MEMBERS, 0)},
        {"argument_bytes": 64},
        {"grid": ["heads", "heads", "tiles"]},
        {"key_multiple": 0},
    ],
)
def test_a_damaged_kernel_is_never_offered_for_a_launch(damage):
    assert not opened(**damage)
    assert list(code_objects.store().path.parent.glob("composable-kernel.json.damaged-*"))
