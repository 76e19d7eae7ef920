"""What is wrong with a node's inputs, as far as that can be known before a run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ...attention_backends.names import check_name, check_sparsity
from ...system.errors import UserError
from ...tools.harness.lineup import parse_backends
from .. import benchmark, capture, encoder_selectors, selector
from ..output import capture_files
from ..patching.forward_pass.selection import Selection

Inputs = Mapping[str, Any]  # None stands for a value that only the run can tell


def answer(node_type: str, inputs: Inputs) -> dict[str, str | None]:
    """For a benchmark on captures it holds their stamp too, which its chart was made with or not."""
    stamp = capture_files.stamp(inputs.get("capture"))
    return {"problem": problem(node_type, inputs), **({"captures": stamp} if stamp else {})}


def problem(node_type: str, inputs: Inputs) -> str | None:
    try:
        CHECKS[node_type](inputs)
    except UserError as error:
        return str(error)
    return None


def _if_known(inputs: Inputs, kind: type | tuple[type, ...], check: Callable[..., object], *names: str) -> None:
    values = [inputs.get(name) for name in names]
    if all(isinstance(value, kind) for value in values):
        check(*values)


def _selector(inputs: Inputs) -> None:
    _if_known(inputs, str, check_name, "backend")
    if inputs.get("cross_backend") != selector.SAME_BACKEND:
        _if_known(inputs, str, check_name, "cross_backend")
    _if_known(inputs, int, selector.hand_set_tile, *selector.TILE_TOOLTIPS)
    _if_known(inputs, (int, float), lambda error, share: check_sparsity(error, share or None), "max_error", "density")
    _if_known(inputs, int, lambda start, end: Selection("auto", None, start, end), "start_step", "end_step")


def _encoder_selector(inputs: Inputs) -> None:
    _if_known(inputs, str, encoder_selectors.check_backend, "backend")


def _benchmark(inputs: Inputs) -> None:
    _if_known(inputs, str, lambda text: parse_backends([text]), "backends")
    if isinstance(chosen := inputs.get("capture"), str):
        on_model = benchmark.wants_model(chosen, connected=inputs.keys())
        if not on_model and chosen == benchmark.NO_CAPTURE:
            _if_known(inputs, str, benchmark.chosen_shapes, "shapes")


def _capture(inputs: Inputs) -> None:
    _if_known(inputs, str, lambda name: capture_files.folder_for(name.strip()), "name")
    _if_known(inputs, str, capture.chosen_calls, "calls")
    _if_known(inputs, str, lambda text: capture.Numbers("steps", text), "steps")


CHECKS: dict[str, Callable[[Inputs], None]] = {
    "AttentionPackSelector": _selector,
    "AttentionPackVAESelector": _encoder_selector,
    "AttentionPackTextEncoderSelector": _encoder_selector,
    "AttentionPackBenchmark": _benchmark,
    "AttentionPackCapture": _capture,
}
