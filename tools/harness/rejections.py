"""Turns errors and the guard's incidents into the status of a report's row."""

from __future__ import annotations

from ...attention_backends.backend import Unsupported
from ...attention_backends.call import Call
from ...attention_backends.function import unguarded
from ...attention_backends.guard import checked_launch, incidents
from ...attention_backends.guard.incident import OVERFLOW, Incident
from ...attention_backends.guard.incident import WRONG as WRONG_VALUES
from ...attention_backends.outside import describe_error
from ...attention_backends.plan import Mishandled, Refused
from .lineup import entrant
from .row import FAILED, OUT_OF_MEMORY, UNSUPPORTED, WRONG
from .session import Rejected


def as_rejection(error: Exception, backend: str, call: Call | None) -> Rejected:
    if isinstance(error, Rejected):
        return error
    if checked_launch.is_out_of_memory(error):
        return Rejected(OUT_OF_MEMORY, "the GPU has too little free memory for it")
    if isinstance(error, Mishandled):
        return Rejected(WRONG, f"it {error.what}")
    if isinstance(error, Refused) and call:
        return _why_refused(entrant(backend).backend, call)
    if isinstance(error, Unsupported):
        return Rejected(UNSUPPORTED, str(error))
    return Rejected(FAILED, describe_error(error))


def _why_refused(backend: str, call: Call) -> Rejected:
    try:
        incident = incidents.against(backend, unguarded.prepare(backend, call).tile, call)
    except Unsupported as reason:
        return Rejected(UNSUPPORTED, str(reason))
    return rejection_for(incident) if incident else Rejected(UNSUPPORTED, "it does not take this call")


def rejection_for(incident: Incident) -> Rejected:
    wrong = incident.cause in (WRONG_VALUES, OVERFLOW)
    return Rejected(WRONG if wrong else FAILED, f"it {incident.happening}" + ", and is set aside" * incident.lasting)
