import json
import random
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from attention_pack.attention_backends.call import Call
from attention_pack.system.errors import UserError
from attention_pack.tools.harness import captures
from attention_pack.tools.harness.inputs import call_for
from support.memory import peak_bytes

SAMPLE = Path(__file__).with_name("samples") / "capture-v1.safetensors"
CPU = torch.device("cpu")
METADATA = {"format": "attention-pack-capture", "version": "1"}


def grouped_call():
    fused = torch.randn(2, 50, 12, 16, generator=torch.Generator().manual_seed(0)).half().transpose(1, 2)
    mask = (torch.arange(50) < 40).expand(2, 8, 50, 50)
    return Call(fused[:, :8], fused[:, 8:10], fused[:, 10:], mask, True, 0.3)


def test_a_call_comes_back_as_it_was(tmp_path):
    call, path = grouped_call(), tmp_path / "Jürgen's 图 1" / "a.safetensors"
    captures.write(path, call, "step 3", 2**20)
    (workload,) = captures.find(path.parent)
    back = call_for(workload, CPU)
    assert all(torch.equal(ours, theirs) for ours, theirs in zip(back[:3], call[:3], strict=True))
    assert torch.equal(back.mask, call.mask[:1, :1, :1])
    assert (back.causal, back.scale, back.query.stride()) == (True, 0.3, (6400, 16, 128, 1))
    assert workload.describe() == "batch 2, 8 heads of 16, 50 queries, 50 keys, fp16, full mask, step 3"


@pytest.mark.parametrize(("cap", "heads", "key_heads"), [(41_000, 8, 2), (40_000, 4, 1), (12_000, 1, 1)])
def test_the_cap_costs_heads(tmp_path, cap, heads, key_heads):
    call, path = grouped_call(), tmp_path / "a.safetensors"
    captures.write(path, call, "", cap)
    back = captures.read(path, CPU)
    assert path.stat().st_size <= cap
    assert torch.equal(back.query, call.query[:, :heads])
    assert torch.equal(back.value, call.value[:, :key_heads])


def test_nothing_is_left_of_a_call_that_cannot_be_saved(tmp_path):
    with pytest.raises(UserError, match="one head of this call takes"):
        captures.write(tmp_path / "a.safetensors", grouped_call(), "", 5000)
    (tmp_path / "b.safetensors").mkdir()
    with pytest.raises(UserError, match="cannot be written"):
        captures.write(tmp_path / "b.safetensors", grouped_call(), "", 2**20)
    assert [path.name for path in tmp_path.iterdir()] == ["b.safetensors"]


def test_version_1_still_reads():
    call = captures.read(SAMPLE, CPU)
    assert torch.equal(call.query, torch.arange(64).view(1, 2, 4, 8).half())
    assert (call.key.shape, call.mask.flatten().tolist(), call.scale) == ((1, 2, 3, 8), [True, True, False], 0.25)


@pytest.mark.parametrize("length", [0, 7, 100, -1])
def test_a_truncated_file(tmp_path, length):
    (path := tmp_path / "a.safetensors").write_bytes(SAMPLE.read_bytes()[:length])
    with pytest.raises(UserError, match="cut short"):
        captures.find(path)


@pytest.mark.parametrize(
    ("shapes", "metadata", "words"),
    [
        ({}, {"format": "pt"}, "not an attention capture"),
        ({}, {"version": "2"}, "version 2"),
        ({}, {"causal": "maybe"}, "its causal"),
        ({}, {"scale": "nan"}, "its scale"),
        ({"value": None}, {}, "no value"),
        ({"key": (1, 2, 3)}, {}, "its key is"),
        ({"key": (1, 2, 3, 4)}, {}, "do not belong together"),
        ({"mask": (1, 1, 2, 3)}, {}, "does not fit"),
    ],
)
def test_a_foreign_file(tmp_path, shapes, metadata, words):
    shapes = dict.fromkeys(("query", "key", "value"), (1, 2, 3, 8)) | shapes
    tensors = {name: torch.zeros(shape) for name, shape in shapes.items() if shape}
    save_file(tensors, tmp_path / "a.safetensors", METADATA | metadata)
    with pytest.raises(UserError, match=words):
        captures.find(tmp_path)


def test_a_missing_file_and_an_empty_folder(tmp_path):
    with pytest.raises(UserError, match="no such file"):
        captures.find(tmp_path / "a.safetensors")
    with pytest.raises(UserError, match="holds no"):
        captures.find(tmp_path)


@pytest.mark.parametrize(("spelling", "causal"), [("1", True), ("True", True), (" false", False), ("0", False)])
def test_causal_as_people_write_it(tmp_path, spelling, causal):
    tensors = {name: torch.zeros(1, 2, 3, 8) for name in ("query", "key", "value")}
    save_file(tensors, path := tmp_path / "a.safetensors", METADATA | {"causal": spelling})
    assert captures.read(path, CPU).causal is causal


@pytest.mark.parametrize("tensors", [1, 20_000])
def test_a_checkpoint_is_refused_without_being_mapped(tmp_path, tensors, monkeypatch):
    entry = {"dtype": "F16", "shape": [0], "data_offsets": [0, 0]}
    header = json.dumps({f"blocks.{number}.weight": entry for number in range(tensors)}).encode()
    (path := tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    monkeypatch.setattr("safetensors.safe_open", mock.Mock(side_effect=MemoryError))
    with pytest.raises(UserError, match="not an attention capture"):
        captures.find(path)
    with pytest.raises(UserError, match="too large for the free memory"):
        captures.find(SAMPLE)


def test_a_damaged_number_still_reads_and_a_damaged_header_reads_right_or_is_refused(tmp_path):
    generator, whole, refused = random.Random(0), SAMPLE.read_bytes(), 0
    header_end = 8 + int.from_bytes(whole[:8], "little")
    for number in range(300):
        data, place = bytearray(whole), generator.randrange(len(whole))
        data[place] = generator.choice(b'0123456789"BF\xff')
        (path := tmp_path / f"{number}.safetensors").write_bytes(data)
        try:
            call = call_for(captures.describe(path), CPU)
        except UserError:
            assert place < header_end
            refused += 1
        else:
            assert call.query.shape == (1, 2, 4, 8)
            assert (call.query.flatten() != torch.arange(64)).sum() <= (place >= header_end)
    assert 50 < refused < 250


def test_a_corner_of_a_capture_takes_only_its_own_memory(tmp_path):
    tokens = torch.randn(1, 2048, 16, 64).half().transpose(1, 2)
    captures.write(path := tmp_path / "a.safetensors", Call(tokens, tokens, tokens), "", 2**30)
    cut = captures.describe(path).cut_for_cpu()
    mapped = path.stat().st_size  # The profiler counts that too, though it is not read.
    assert peak_bytes(lambda: call_for(cut, CPU), CPU) < mapped + 2 * cut.input_bytes
    assert torch.equal(call_for(cut, CPU).value, tokens[:, :1, :64])
