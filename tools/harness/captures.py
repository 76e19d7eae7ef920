"""The capture format: one real attention call in a safetensors file."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ...attention_backends.call import Call, dtype_name
from ...attention_backends.calls.bucket import masking_by_content
from ...attention_backends.calls.operands import compact
from ...attention_backends.calls.pieces import corner
from ...system.errors import UserError
from .workload import Workload

FORMAT = "attention-pack-capture"
FORMAT_VERSION = 1
SUFFIX = ".safetensors"
MAX_CAPTURES = 256
HEADER_BYTES = 2048  # an upper bound, since the origin is cut short
MAX_ORIGIN_LENGTH = 120
MAX_HEADER_BYTES = 2**20  # for reading
_TRUTH = {"0": False, "1": True, "false": False, "true": True}
_TENSORS = ("query", "key", "value")
_CALL_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}
_STORED_DTYPES = {**_CALL_DTYPES, "F64": torch.float64, "BOOL": torch.bool}


def write(path: Path, call: Call, origin: str, max_bytes: int) -> None:
    """Save a call. To stay under `max_bytes` it keeps only the first heads."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    if call.query.dtype not in _CALL_DTYPES.values():
        raise UserError(f"a call in {call.query.dtype} cannot be replayed")
    kept = _first_heads_within(call, max_bytes)
    origin = origin[:MAX_ORIGIN_LENGTH]
    if kept.query.shape[1] < call.query.shape[1]:
        origin += f", cut from {call.query.shape[1]} heads"
    metadata = {"format": FORMAT, "version": str(FORMAT_VERSION), "origin": origin, "causal": str(int(call.causal))}
    if call.scale is not None:
        metadata["scale"] = repr(float(call.scale))
    tensors = {}
    for name, tensor in _named_tensors(kept).items():
        if name != "mask":
            metadata[f"{name}_layout"] = "BNHD" if tensor.stride(1) < tensor.stride(2) else "BHND"
        tensors[name] = tensor.detach().to("cpu", copy=True).contiguous()  # safetensors refuses shared memory
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, partial, metadata)
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"the file cannot be written: {error}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def files_in(folder: Path) -> list[Path]:
    try:
        return sorted(file for file in folder.iterdir() if file.suffix.lower() == SUFFIX and file.name[0] != ".")
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error.strerror}") from None


def find(path: Path) -> list[Workload]:
    """The capture at `path`, or all in that folder. Reads only their headers."""
    if not path.is_dir():
        return [describe(path)]
    files = files_in(path)
    if not files:
        raise UserError(f"{path} holds no {SUFFIX} file. Name a folder that the Capture node wrote.")
    if len(files) > MAX_CAPTURES:
        raise UserError(f"{path} holds {len(files)} captures, and one run takes at most {MAX_CAPTURES}. Name one file.")
    return [describe(file) for file in files]


def describe(path: Path) -> Workload:
    call = read(path, torch.device("meta"))
    with _opened(path) as file:
        origin = " ".join(file.metadata().get("origin", "")[: 2 * MAX_ORIGIN_LENGTH].split())
        masking = masking_by_content(call if call.mask is None else call._replace(mask=file.get_tensor("mask")))
    remark = ", ".join(filter(None, [masking * (masking != "unmasked"), origin]))
    batch, heads, queries, head_size = call.query.shape
    sizes = batch, heads, queries, call.key.shape[2], head_size
    return Workload(path.stem, *sizes, dtype_name(call.query.dtype), 0.0, str(path), remark, masking)


def read(path: Path, device: torch.device, sizes: tuple[int, int, int, int] | None = None) -> Call:
    """Reads only the corner of `sizes`: batches, heads, queries and keys. For the meta device, only the header."""
    with _opened(path) as file:
        _check_sizes(path, file)
        metadata = file.metadata()
        stored = {name: file.get_slice(name) for name in (*_TENSORS, "mask") if name in file.keys()}  # noqa: SIM118
        blank = {name: torch.empty(part.get_shape(), device="meta") for name, part in stored.items()}
        whole = Call(blank["query"], blank["key"], blank["value"], blank.get("mask"))
        wanted = corner(whole, *sizes) if sizes else whole

        def load(name: str, dtype_of: str) -> torch.Tensor:
            shape, dtype = getattr(wanted, name).shape, _STORED_DTYPES[stored[dtype_of].get_dtype()]
            tensor = torch.empty(shape, dtype=dtype, device=device)
            if metadata.get(f"{name}_layout") == "BNHD":
                tensor = tensor.view(shape[0], shape[2], shape[1], shape[3]).transpose(1, 2)
            if device.type != "meta":
                tensor.copy_(stored[name][tuple(map(slice, shape))])
            return tensor

        query, key, value = (load(name, dtype_of="query") for name in _TENSORS)  # as the selector does
        mask = load("mask", dtype_of="mask") if "mask" in stored else None
        return Call(query, key, value, mask, _causal(path, metadata), _scale(path, metadata))


def _named_tensors(call: Call) -> dict[str, torch.Tensor]:
    tensors = {"query": call.query, "key": call.key, "value": call.value}
    if call.mask is not None:
        tensors["mask"] = compact(call.mask)
    return tensors


def _first_heads_within(call: Call, max_bytes: int) -> Call:
    batch, heads, queries, _ = call.query.shape
    for count in range(heads, 0, -1):
        kept = corner(call, batch, count, queries, call.key.shape[2])
        size = HEADER_BYTES + sum(tensor.numel() * tensor.element_size() for tensor in _named_tensors(kept).values())
        if size <= max_bytes:
            return kept
    raise UserError(f"one head of this call takes {size / 2**20:.2f} MB, and {max_bytes / 2**20:.2f} MB are left")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise UserError(f"{path}: no such file. Captures are in ComfyUI's output/attention_pack/captures.")
    try:
        if (metadata := _metadata(path)) is not None:
            _check_format(path, metadata)
        with safe_open(path, framework="pt") as file:
            _check_format(path, file.metadata() or {})
            yield file
    except MemoryError:
        raise UserError(f"{path} is too large for the free memory. Capture it with a lower max_megabytes.") from None
    except SafetensorError as error:
        raise UserError(
            f"{path} is cut short, or is not a safetensors file ({error}). Copy it again, or capture it anew."
        ) from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def _metadata(path: Path) -> dict[str, str] | None:
    """From the header alone: safetensors maps the whole file first, which fails for a checkpoint. None: damaged."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(min(length, MAX_HEADER_BYTES))
    if length > MAX_HEADER_BYTES and len(header) == MAX_HEADER_BYTES and header.startswith(b'{"'):
        return {}  # It lists thousands of tensors.
    try:
        return {name: str(text) for name, text in json.loads(header).get("__metadata__", {}).items()}
    except (ValueError, AttributeError, RecursionError):
        return None


def _check_format(path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise UserError(f"{path} is a safetensors file, but not an attention capture. Make one with the Capture node.")
    if metadata.get("version") != str(FORMAT_VERSION):
        found = metadata.get("version", "none")[:20]
        raise UserError(f"{path} is a capture of version {found}, and this pack reads {FORMAT_VERSION}. Update it.")


def _damaged(path: Path, what: str) -> UserError:
    return UserError(f"{path} is a damaged capture: {what}. Capture it anew.")


def _check_sizes(path: Path, file: Any) -> None:
    stored = {name: file.get_slice(name) for name in (*_TENSORS, "mask") if name in file.keys()}  # noqa: SIM118
    if missing := [name for name in _TENSORS if name not in stored]:
        raise _damaged(path, f"it has no {missing[0]}")
    for name, tensor in stored.items():
        allowed = _STORED_DTYPES if name == "mask" else _CALL_DTYPES
        if len(tensor.get_shape()) != 4 or 0 in tensor.get_shape() or tensor.get_dtype() not in allowed:
            raise _damaged(path, f"its {name} is {tensor.get_dtype()} of shape {tensor.get_shape()}")
    query, key, value = (stored[name].get_shape() for name in _TENSORS)
    if key[:3] != value[:3] or (query[0], query[3]) != (key[0], key[3]) or query[1] % key[1]:
        raise _damaged(path, f"query {query}, key {key} and value {value} do not belong together")
    scores = (*query[:3], key[2])
    mask = stored["mask"].get_shape() if "mask" in stored else scores
    if any(size not in (1, full) for size, full in zip(mask, scores, strict=True)):
        raise _damaged(path, f"its mask {mask} does not fit scores of shape {list(scores)}")


def _causal(path: Path, metadata: dict[str, str]) -> bool:
    spelling = metadata.get("causal", "0")
    if (causal := _TRUTH.get(spelling.strip().lower())) is None:
        raise _damaged(path, f"its causal is {spelling[:20]!r}, and not 0 or 1")
    return causal


def _scale(path: Path, metadata: dict[str, str]) -> float | None:
    if "scale" not in metadata:
        return None
    with contextlib.suppress(ValueError):
        if math.isfinite(scale := float(metadata["scale"])):
            return scale
    raise _damaged(path, f"its scale is {metadata['scale'][:20]!r}")
