"""The capture format: one real attention call in a safetensors file."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..system.errors import UserError
from .workload import DTYPES, Inputs, Workload

FORMAT = "attention-pack-capture"
FORMAT_VERSION = 1
SUFFIX = ".safetensors"
MAX_CAPTURES = 256
HEADER_BYTES = 2048  # an upper bound, since the origin is cut short
MAX_ORIGIN_LENGTH = 120
_TENSORS = ("query", "key", "value")
_STORED_DTYPES = {"F16": "fp16", "BF16": "bf16", "F32": "fp32"}
_MASK_DTYPES = {"BOOL", "F64", *_STORED_DTYPES}


def write(path: Path, inputs: Inputs, origin: str, max_bytes: int) -> int:
    """Save a call and return the file's size. To stay under `max_bytes` it keeps only the first heads."""
    from safetensors.torch import save_file

    kept = _first_heads_within(inputs, max_bytes)
    origin = origin[:MAX_ORIGIN_LENGTH]
    if kept.query.shape[1] < inputs.query.shape[1]:
        origin += f", cut from {inputs.query.shape[1]} heads"
    metadata = {"format": FORMAT, "version": str(FORMAT_VERSION), "origin": origin, "causal": str(int(inputs.causal))}
    if inputs.scale is not None:
        metadata["scale"] = repr(float(inputs.scale))
    tensors = {}
    for name, tensor in _named_tensors(kept).items():
        if name != "mask":
            metadata[f"{name}_layout"] = "BNHD" if tensor.stride(1) < tensor.stride(2) else "BHND"
        tensors[name] = tensor.detach().to("cpu", copy=True).contiguous()  # safetensors refuses shared memory
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        save_file(tensors, partial, metadata)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return path.stat().st_size


def find(path: Path) -> list[Workload]:
    """The capture at `path`, or all in that folder. Reads only their headers."""
    if not path.is_dir():
        return [describe(path)]
    files = sorted(file for file in path.iterdir() if file.suffix.lower() == SUFFIX and file.name[0] != ".")
    if not files:
        raise UserError(f"{path} holds no {SUFFIX} file. Name a folder that the Capture node wrote.")
    if len(files) > MAX_CAPTURES:
        raise UserError(f"{path} holds {len(files)} captures, and one run takes at most {MAX_CAPTURES}. Name one file.")
    return [describe(file) for file in files]


def describe(path: Path) -> Workload:
    with _opened(path) as file:
        (batch, heads, queries, head_size), keys = _checked_sizes(path, file)
        remarks = ["masked" if "mask" in file.keys() else "", file.metadata().get("origin", "")]  # noqa: SIM118
        remark = " ".join(", ".join(filter(None, remarks))[: 2 * MAX_ORIGIN_LENGTH].split())
        dtype = _STORED_DTYPES[file.get_slice("query").get_dtype()]
        _scale(path, file.metadata())
    return Workload(path.stem, batch, heads, queries, keys, head_size, dtype, capture=str(path), remark=remark)


def read_inputs(path: str, device: torch.device) -> Inputs:
    dtype = getattr(torch, DTYPES[describe(Path(path)).dtype])
    with _opened(Path(path)) as file:
        metadata = file.metadata()

        def load(name: str) -> torch.Tensor:
            tensor = file.get_tensor(name).to(device, dtype)  # Like the node, which computes in Q's dtype.
            if metadata.get(f"{name}_layout") == "BNHD":
                return tensor.transpose(1, 2).contiguous().transpose(1, 2)
            return tensor

        mask = file.get_tensor("mask").to(device) if "mask" in file.keys() else None  # noqa: SIM118
        causal = metadata.get("causal") == "1"
        return Inputs(load("query"), load("key"), load("value"), mask, causal, _scale(Path(path), metadata))


def _named_tensors(inputs: Inputs) -> dict[str, torch.Tensor]:
    tensors = {"query": inputs.query, "key": inputs.key, "value": inputs.value}
    if (mask := inputs.mask) is not None:
        # An expanded mask would be written out in full.
        tensors["mask"] = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    return tensors


def _first_heads_within(inputs: Inputs, max_bytes: int) -> Inputs:
    group = inputs.query.shape[1] // inputs.key.shape[1]
    for shared in range(inputs.key.shape[1], 0, -1):
        kept = inputs._replace(
            query=inputs.query[:, : shared * group],
            key=inputs.key[:, :shared],
            value=inputs.value[:, :shared],
            mask=None if inputs.mask is None else inputs.mask[:, : shared * group],
        )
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
        with safe_open(path, framework="pt") as file:
            _check_format(path, file.metadata() or {})
            yield file
    except SafetensorError as error:
        raise UserError(
            f"{path} is cut short, or is not a safetensors file ({error}). Copy it again, or capture it anew."
        ) from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def _check_format(path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise UserError(f"{path} is a safetensors file, but not an attention capture. Make one with the Capture node.")
    if metadata.get("version") != str(FORMAT_VERSION):
        found = metadata.get("version", "none")[:20]
        raise UserError(f"{path} is a capture of version {found}, and this pack reads {FORMAT_VERSION}. Update it.")


def _damaged(path: Path, what: str) -> UserError:
    return UserError(f"{path} is a damaged capture: {what}. Capture it anew.")


def _checked_sizes(path: Path, file: Any) -> tuple[list[int], int]:
    """The query's shape and the number of keys, once the tensors are known to make up one call."""
    stored = {name: file.get_slice(name) for name in (*_TENSORS, "mask") if name in file.keys()}  # noqa: SIM118
    if missing := [name for name in _TENSORS if name not in stored]:
        raise _damaged(path, f"it has no {missing[0]}")
    for name, tensor in stored.items():
        allowed = _MASK_DTYPES if name == "mask" else _STORED_DTYPES
        if len(tensor.get_shape()) != 4 or 0 in tensor.get_shape() or tensor.get_dtype() not in allowed:
            raise _damaged(path, f"its {name} is {tensor.get_dtype()} of shape {tensor.get_shape()}")
    query, key, value = (stored[name].get_shape() for name in _TENSORS)
    if key[:3] != value[:3] or (query[0], query[3]) != (key[0], key[3]) or query[1] % key[1]:
        raise _damaged(path, f"query {query}, key {key} and value {value} do not belong together")
    scores = (*query[:3], key[2])
    mask = stored["mask"].get_shape() if "mask" in stored else scores
    if any(size not in (1, full) for size, full in zip(mask, scores, strict=True)):
        raise _damaged(path, f"its mask {mask} does not fit scores of shape {list(scores)}")
    return query, key[2]


def _scale(path: Path, metadata: dict[str, str]) -> float | None:
    if "scale" not in metadata:
        return None
    with contextlib.suppress(ValueError):
        if math.isfinite(scale := float(metadata["scale"])):
            return scale
    raise _damaged(path, f"its scale is {metadata['scale'][:20]!r}")
