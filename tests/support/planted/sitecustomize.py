"""On a child process's path, this makes real backends misbehave.

PLANTED_FAULTS maps "backend" or "backend tile" to a fault's name. Each call is noted in the file PLANTED_LOG.
PLANTED_RX_6000 makes the device count as one, with a Triton that is not known to be stable on it.
"""

import importlib
import json
import os
import signal
import sys
import time

FAULTS = json.loads(os.environ.get("PLANTED_FAULTS", "{}"))


def misbehave(fault, call, run):
    import torch

    if fault == "dies":
        os._exit(77)
    if fault == "is told to end":
        os.kill(os.getpid(), signal.SIGTERM) if os.name == "posix" else os._exit(0xC000013A - 2**32)
    if fault == "hangs":
        time.sleep(3600)
    if fault == "raises":
        raise RuntimeError("a planted failure")
    if fault == "out of memory":
        raise torch.OutOfMemoryError("CUDA out of memory")
    if fault == "zeros":
        return torch.zeros_like(call.query)
    if fault == "nan":
        return torch.full_like(call.query, torch.nan)
    if fault == "slow":
        time.sleep(0.3)
    return run()


def plant(backend):
    healthy = backend.run

    def run(call, tile, overflow):
        with open(os.environ["PLANTED_LOG"], "a", encoding="utf-8") as log:
            print(json.dumps([backend.name, str(tile or ""), call.query.stride(), os.getpid()]), file=log)
        fault = FAULTS.get(f"{backend.name} {tile}") or FAULTS.get(backend.name)
        return misbehave(fault, call, lambda: healthy(call, tile, overflow))

    backend.run = run
    if backend.name in FAULTS:
        backend.competes = lambda device: True  # so that auto meets it on a CPU too


def import_module(name, package=None, real=importlib.import_module):
    module = real(name, package)
    if name == "attention_pack.tools.harness.stage":
        importlib.import_module = real
        if os.environ.get("PLANTED_RX_6000"):
            tritons = sys.modules["attention_pack.system.tritons"]
            tritons.at_risk_from_int8, tritons.is_stable = lambda gpu: True, lambda gpu, version: False
        for backend in sys.modules["attention_pack.attention_backends.registry"].BACKENDS.values():
            plant(backend)
    return module


importlib.import_module = import_module
