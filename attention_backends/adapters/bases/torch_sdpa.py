"""What the backends built on PyTorch's scaled_dot_product_attention share."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ....kernels.configs.tile import Tile
from ....system.command import pack_command
from ...backend import Backend
from ...call import Call
from ...calls.operands import ALIGNMENT, additive_in, aligned, compact, with_causal_mask, zero_blind_rows

# The math kernel holds about three float32 copies of the scores: 768 MiB for this many. A fixed limit, and not
# the free memory, so that a seed gives the same image whatever else is loaded.
MAX_SCORES = 1 << 26

_switches = threading.Lock()  # sdpa_kernel saves and restores process-wide flags.


def prepared(call: Call, fused: bool = True) -> Call:
    """The same call in a form that PyTorch takes. Its fused GPU kernels want a mask in the query's dtype."""
    query, key, value, mask = call.query, call.key, call.value, call.mask
    fused = fused and query.is_cuda
    if fused:
        query, key, value = aligned(query), aligned(key), aligned(value)
    if mask is None:
        is_same = query is call.query and key is call.key and value is call.value
        return call if is_same else call._replace(query=query, key=key, value=value)
    mask = compact(with_causal_mask(call).mask if call.causal else mask)  # type: ignore[arg-type]
    if mask.is_floating_point() and (fused or mask.dtype != query.dtype):
        mask = additive_in(query.dtype if fused else torch.promote_types(query.dtype, torch.float32), mask)
    mask = mask.expand(-1, -1, -1, key.shape[2])
    if mask.stride(3) != 1 or mask.data_ptr() % 16:
        mask = mask.clone(memory_format=torch.contiguous_format)
    return call._replace(query=query, key=key, value=value, mask=mask, causal=False)


def ungrouped(call: Call) -> Call:
    if not call.grouped:
        return call
    group = call.query.shape[1] // call.key.shape[1]
    return call._replace(key=call.key.repeat_interleave(group, 1), value=call.value.repeat_interleave(group, 1))


def run_prepared(call: Call) -> Tensor:
    query, mask = call.query, call.mask
    out = scaled_dot_product_attention(
        query, call.key, call.value, mask, call.dropout, call.causal, scale=call.scale, enable_gqa=call.grouped
    )
    return out if mask is None or query.is_cpu else zero_blind_rows(out, mask)


def run_empty(call: Call) -> Tensor:
    """For a call in which Q, K or V holds no number."""
    if not call.pairs or not call.value.shape[3]:
        # Zeros, made from the inputs so that gradients reach them.
        nothing = sum(tensor[..., :0].sum() for tensor in call.tensors)
        return call.query.new_zeros(call.out_shape) + nothing
    # With head size 0 every score is 0, and the mask alone weighs the values.
    query, key = (torch.nn.functional.pad(tensor, (0, 1)) for tensor in (call.query, call.key))
    return run_forced(SDPBackend.MATH, prepared(call._replace(query=query, key=key), fused=False))


def run_forced(kernel: SDPBackend, call: Call) -> Tensor:
    with _switches, sdpa_kernel(kernel):
        return run_prepared(call)


def needs_too_many_scores(call: Call) -> bool:
    """Whether no fused kernel takes the call, and it is too large for the math kernel to do at once."""
    if call.pairs <= MAX_SCORES:
        return False
    try:
        choice = torch._fused_sdp_choice(*call.tensors, call.mask, call.dropout, call.causal, enable_gqa=call.grouped)
    except RuntimeError:  # This kind of device has no fused kernel to choose.
        return True
    return choice == SDPBackend.MATH.value


class FusedSdpa(Backend):
    """One of PyTorch's fused kernels, forced."""

    which: SDPBackend
    takes_groups = True
    gives_lse = True

    def can_use(self, parameters: SDPAParams) -> bool:
        raise NotImplementedError

    def run_operator(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> tuple[Any, ...]:
        """The operator behind SDPA, which spares a plain call the cost of flipping the flags.

        It returns the output first, and then the log-sum-exp if the call wants it.
        """
        raise NotImplementedError

    def why_unavailable(self, device: torch.device) -> str | None:
        return None if device.type == "cuda" else "it needs an NVIDIA or AMD GPU"

    def refusals(self, call: Call) -> list[str]:
        if (reasons := super().refusals(call)) or not call.query.is_cuda:
            return reasons
        ready = self._prepared(call)
        with torch.cuda.device(call.query.device):  # PyTorch answers for the current GPU.
            if self.can_use(SDPAParams(*ready.tensors, ready.mask, ready.dropout, ready.causal, ready.grouped)):
                return []
        hint = f"; `{pack_command('doctor')}` shows whether AOTriton is switched off" if torch.version.hip else ""
        return [f"PyTorch has no such kernel for {call.kind} on this GPU{hint}"]

    def run(self, call: Call, tile: Tile | None, overflow: Tensor | None) -> Tensor:
        if call.lse is not None:
            query, key, value = map(aligned, ungrouped(call).tensors)
            out, lse, *_ = self.run_operator(query, key, value, call)
            call.lse.copy_(lse.flatten(2)[:, :, : call.query.shape[2]])  # One kernel adds a dimension, and one pads.
            return out
        query, key = call.query, call.key
        _, heads, _, size = query.shape
        plain = call.mask is None and not call.dropout and not size % ALIGNMENT and heads == key.shape[1]
        if plain and query.is_cuda and not call.needs_gradients:
            return self.run_operator(aligned(query), aligned(key), aligned(call.value), call)[0]
        return run_forced(self.which, self._prepared(call))

    def lse_refusals(self, call: Call) -> list[str]:
        is_plain = call.mask is None and not call.query.shape[3] % ALIGNMENT
        words = f"its log-sum-exp needs a call with no mask, and a head size that is a multiple of {ALIGNMENT}"
        return super().lse_refusals(call) + [words] * (not is_plain)

    def _prepared(self, call: Call) -> Call:
        return prepared(call if self.takes_groups and call.query.is_cuda else ungrouped(call))
