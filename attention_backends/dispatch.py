"""Takes a call to its backend. A shape seen before costs one look-up; any other goes through `checked_call`."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

from torch import Tensor, float32, is_grad_enabled
from torch.cuda import is_current_stream_capturing

from .auto import choice
from .call import Call
from .guard import checked_call, device_state
from .guard.device_state import DeviceState
from .guard.reference import Reference
from .guard.watch import current
from .plan import Plan, Request

# Outside a forward pass, one call in so many of a shape reads the flag. If it is up, so many of each are checked.
LOOK_EVERY, CALLS_IN_DOUBT = 4, 16
# A GPU is done with a smaller output than this before Python has made the next call, so there a look is rarer.
SMALL, SMALL_LOOK_EVERY = 1 << 20, 20
CHECK_EVERY = 100  # Outside a pass, one call in so many of a shape is compared with the reference.


def attend(request: Request, call: Call, signature: Hashable = None) -> Tensor:
    """B, H, N, D in any layout. A caller that repeats a call may keep its `signature_of`."""
    query = call.query
    device = query.device
    state = device_state.of(device)
    signature = signature or signature_of(request, call)
    plan = state.plans.get(signature)
    watch = current.watch
    flag = watch.flags[device] if watch else state.flag
    needs_care = watch and (watch.careful or (query.is_cuda and is_current_stream_capturing()))
    if plan and flag and not plan.doubts and not needs_care:
        try:
            out: Tensor | None = plan.launch(call, flag.overflow)
            if isinstance(out, Tensor) and out.dtype is plan.out_dtype and out.shape == plan.out_shape:
                if watch:
                    watch.observe(plan, call, out)
                    return out
                plan.uses += 1
                if (plan.uses % LOOK_EVERY and not request.waits) or _looks_well(request, state, plan, call, out):
                    return out
        except Exception as error:
            if checked_call.is_for_the_caller(plan, error):
                raise
            plan = checked_call.after_error(plan, call, error, watch)
        out = None  # The second launch needs its memory.
    out = checked_call.attend(choice, request, call, signature, watch, plan)
    return attend(request, call) if out is None else out


def planned(request: Request, call: Call) -> Plan | None:
    """What serves this call, once it has been made."""
    return device_state.of(call.query.device).plans.get(signature_of(request, call))


def signature_of(request: Request, call: Call) -> tuple[Any, ...]:
    query, mask = call.query, call.mask
    return (
        request,
        query.shape,
        call.key.shape,
        call.value.shape,
        query.dtype,
        mask is not None and (mask.shape, mask.dtype, mask.device),
        call.causal,
        call.host,
        call.lse is not None,
        call.dropout,
        is_grad_enabled() and call.needs_gradients,
    )


def _looks_well(request: Request, state: DeviceState, plan: Plan, call: Call, out: Tensor) -> bool:
    """False if this call should be made again, and checked."""
    is_small = out.is_cuda and out.numel() < SMALL
    if (is_small and plan.uses % SMALL_LOOK_EVERY and not request.waits) or (
        out.is_cuda and is_current_stream_capturing()
    ):
        return True
    if request.waits:
        if not math.isfinite(out.detach().sum(dtype=float32).item()):
            return False
    elif state.flag and state.flag.was_up(out):
        for each in list(state.plans.values()):
            each.doubts = max(each.doubts, CALLS_IN_DOUBT)
        return False
    if plan.uses % CHECK_EVERY or not plan.compared:
        return True
    # A third of a whole check's cost, but it knows nothing of a log-sum-exp.
    reference = None if call.wants_lse else Reference(call, next(state.turns), with_ends=False)
    return reference is not None and reference.error(out) <= plan.backend.tolerance(call).usual
