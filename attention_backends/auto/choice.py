"""Which backend serves a call: the one that was asked for, the fastest, or a fallback."""

from __future__ import annotations

from collections.abc import Container, Iterator

from ...kernels.configs.tile import Tile
from ...system.errors import UserError
from .. import registry
from ..backend import FULL, Backend, SetAside, Unsupported
from ..call import Call
from ..calls.bucket import Bucket
from ..guard import incidents
from ..names import AUTO_NAMES, AUTO_QUANTIZED, LAST_RESORT, check_name
from ..outside import Outside
from ..plan import Plan, Refused, Request
from . import measurements, race
from .ladder import completed, plan_for


def choose(request: Request, call: Call, may_race: bool = True) -> Plan:
    check_name(request.backend)
    may_race = may_race and not call.dropout and not call.needs_gradients
    if request.backend in AUTO_NAMES:
        quantized = request.backend == AUTO_QUANTIZED and not request.full_precision
        may_race = may_race and call.query.device.type in ("cuda", "cpu")
        return _fastest(request, call, quantized, may_race)

    backend = registry.BACKENDS[request.backend].with_settings(request.max_error, request.density)
    if not request.full_precision and (handover := backend.hands_over(call)):
        other, why = handover
        plan = choose(request._replace(backend=other), call, may_race)
        plan.handed_over = not plan.fell_back
        plan.note = f"{backend.name} {why}, on {plan.backend.name}. {plan.note}".rstrip()
        return plan
    if request.full_precision and not backend.is_exact_for(call):
        obstacle = Unsupported("the model asks for full precision")  # This is no failure, so strict allows it.
    else:
        try:
            return _as_asked(request, backend, call)
        except Unsupported as error:
            obstacle = error.with_traceback(None)  # Its frames would keep the tensors alive.
        if request.strict:
            raise Refused(f"{backend.name} cannot run this call: {obstacle}. Choose another one, or turn strict off.")
    plan = _fastest(request._replace(tile=None), call, False, may_race and call.query.is_cuda)
    plan.fell_back = True
    plan.note = f"{backend.name} falls back to {plan.backend.name}: {obstacle}."
    plan.avoids = backend.name if isinstance(obstacle, SetAside) else None
    return plan


def stand_in(call: Call, passed_over: Container[str]) -> Plan:
    """A full-precision backend for one call that others got wrong."""
    return _first_to_take((each for each in _in_order(call, False, False) if each.name not in passed_over), call, None)


def _as_asked(request: Request, backend: Backend, call: Call) -> Plan:
    plan = plan_for(backend, call, request.tile)
    tile = completed(request.tile, backend, call)
    if request.strict and tile and (incident := incidents.against(backend.name, tile, call)):
        raise SetAside(f"it {incident.happening}")
    return plan


def _fastest(request: Request, call: Call, quantized: bool, may_race: bool) -> Plan:
    return _first_to_take(_in_order(call, quantized, may_race), call, request.tile)


def _first_to_take(backends: Iterator[Backend], call: Call, hand_set: Tile | None) -> Plan:
    reasons = {}
    for backend in backends:
        try:
            return plan_for(backend, call, hand_set)
        except Unsupported as reason:
            reasons[backend.name] = f"{backend.name}: {reason}."
    raise UserError(" ".join([f"No backend takes this call ({call.kind}).", *reasons.values()]))


def _in_order(call: Call, quantized: bool, may_race: bool) -> Iterator[Backend]:
    """The contenders by the best evidence there is, and then the backends that take anything."""
    device, bucket = call.query.device, Bucket.by_content(call)
    # One that would hand the call over is slower on it, and the tuner's time for it is really the other's.
    contenders = (each for each in registry.contenders(device, quantized) if not each.hands_over(call))
    field = {each.name: each for each in contenders if quantized or each.is_exact_for(call)}
    host = call.host if call.host and call.host.precision == FULL else None
    if host:
        field[host.name] = host

    if tuned := measurements.nearest(measurements.tuned(device).entries().values(), bucket):
        yield from (field[name] for name in tuned.fastest_first if name in field)
    shipped = measurements.nearest(measurements.shipped(device), bucket)
    # The machine that they were measured on lacked some packages that this one may have.
    if shipped and not (may_race and any(_is_untimed_package(each, shipped, call) for each in field.values())):
        yield from (field[name] for name in shipped.fastest_first if name in field)
    if may_race:
        yield from (field[name] for name in race.ranking(list(field.values()), call) if name in field)
    if host:
        yield host
    yield registry.BACKENDS["sdpa"]
    yield from (backend for backend in field.values() if backend.precision == FULL)
    yield registry.BACKENDS[LAST_RESORT]


def _is_untimed_package(backend: Backend, timing: measurements.Timing, call: Call) -> bool:
    return isinstance(backend, Outside) and backend.name not in timing.seconds and race.takes(backend, call)
