"""Turns errors and the guard's incidents into the status of a report's row."""

from __future__ import annotations

from ...attention_backends import direct
from ...attention_backends.auto.choice import Refused
from ...attention_backends.backend import Unsupported
from ...attention_backends.call import Call
from ...attention_backends.guard import incidents, trial
from ...attention_backends.outside import describe_error
from .report import FAILED, OUT_OF_MEMORY, UNSUPPORTED, WRONG
from .session import Rejected


def as_rejection(error: Exception, backend: str, call: Call | None) -> Rejected:
    if isinstance(error, Rejected):
        return error
    if trial.is_out_of_memory(error):
        return Rejected(OUT_OF_MEMORY, "the GPU has too little free memory for it")
    if isinstance(error, Refused) and call:
        return _why_refused(backend, call)
    if isinstance(error, Unsupported):
        return Rejected(UNSUPPORTED, str(error))
    return Rejected(FAILED, describe_error(error))


def _why_refused(backend: str, call: Call) -> Rejected:
    try:
        incident = incidents.against(backend, direct.prepare(backend, call).tile, call)
    except Unsupported as reason:
        return Rejected(UNSUPPORTED, str(reason))
    return rejection_for(incident) if incident else Rejected(UNSUPPORTED, "it does not take this call")


def rejection_for(incident: incidents.Incident) -> Rejected:
    wrong = incident.cause in (incidents.WRONG, incidents.OVERFLOW)
    return Rejected(WRONG if wrong else FAILED, f"it {incident.happening}" + ", and is set aside" * incident.lasting)
