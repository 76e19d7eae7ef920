"""Which backend serves a call: the one that was asked for, the fastest, or a fallback."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor

from ...system.errors import UserError
from .. import registry
from ..backend import FULL, Backend, SetAside, Unsupported
from ..call import Call
from ..guard import incidents
from ..names import AUTO_NAMES, AUTO_QUANTIZED, check_name
from ..plan import Plan, Request, completed, plan_for
from . import measurements, race
from .measurements import Bucket


class Refused(UserError):
    """With `strict`, the backend that was asked for cannot serve the call."""


def choose(request: Request, call: Call, overflow: Tensor | None = None, may_race: bool = True) -> Plan:
    check_name(request.backend)
    may_race = may_race and not call.dropout and not call.needs_gradients
    if request.backend in AUTO_NAMES:
        quantized = request.backend == AUTO_QUANTIZED and not request.full_precision
        may_race = may_race and call.query.device.type in ("cuda", "cpu")
        return _fastest(request, call, quantized, overflow, may_race)

    backend = registry.BACKENDS[request.backend]
    if request.full_precision and backend.precision != FULL:
        obstacle = Unsupported("the model asks for full precision")  # This is no failure, so strict allows it.
    else:
        try:
            return _as_asked(request, backend, call)
        except Unsupported as error:
            obstacle = error.with_traceback(None)  # Its frames would keep the tensors alive.
        if request.strict:
            raise Refused(f"{backend.name} cannot run this call: {obstacle}. Choose another one, or turn strict off.")
    plan = _fastest(request._replace(tile=None), call, False, overflow, may_race and call.query.is_cuda)
    plan.fell_back = True
    plan.note = f"{backend.name} falls back to {plan.backend.name}: {obstacle}."
    plan.avoids = backend.name if isinstance(obstacle, SetAside) else None
    return plan


def _as_asked(request: Request, backend: Backend, call: Call) -> Plan:
    plan = plan_for(backend, call, request.tile)
    tile = completed(request.tile, backend, call)
    if request.strict and tile and (incident := incidents.against(backend.name, tile, call)):
        raise SetAside(f"it {incident.happening}")
    return plan


def _fastest(request: Request, call: Call, quantized: bool, overflow: Tensor | None, may_race: bool) -> Plan:
    for backend in _in_order(call, quantized, overflow, may_race):
        with contextlib.suppress(Unsupported):
            return plan_for(backend, call, request.tile)
    raise UserError(f"No backend takes this call ({call.kind}).")


def _in_order(call: Call, quantized: bool, overflow: Tensor | None, may_race: bool) -> Iterator[Backend]:
    """The contenders by the best evidence there is, and then the backends that take anything."""
    device, bucket = call.query.device, Bucket.of(call)
    field = {backend.name: backend for backend in registry.contenders(device, quantized)}
    host = call.host if call.host and call.host.precision == FULL else None
    if host:
        field[host.name] = host

    for timings in (measurements.tuned(device).entries().values(), measurements.shipped(device)):
        if timing := measurements.nearest(timings, bucket):
            yield from (field[name] for name in timing.fastest_first if name in field)
    if may_race:
        yield from (field[name] for name in race.ranking(list(field.values()), call, overflow) if name in field)
    if host:
        yield host
    yield registry.BACKENDS["sdpa"]
    yield from (backend for backend in field.values() if backend.precision == FULL)
    yield registry.BACKENDS["sdpa_math"]
