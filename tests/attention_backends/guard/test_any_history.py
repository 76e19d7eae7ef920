"""Over any history, a backend that is wrong is caught, and one that is right stays."""

import contextlib
import os
import tempfile
from unittest import mock

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from attention_pack.attention_backends import dispatch, status
from attention_pack.attention_backends.guard import incidents
from attention_pack.attention_backends.guard.guarded_run import GuardedRun
from attention_pack.attention_backends.plan import Request
from attention_pack.attention_backends.registry import BACKENDS
from support.calls import noise, normal_call, one_nan, raises, right_output, zeros
from support.deaths import dying_in
from support.hard_inputs import relative_error

CPU, NAME = torch.device("cpu"), "sdpa_flash"
REQUEST = Request(NAME)
FAULTS = [raises, zeros, noise, one_nan, lambda out, tile: None, lambda out, tile: out.double()]
CALLS = [normal_call(shape=(1, 3, tokens, size), dtype=torch.float32) for tokens, size in ((8, 16), (20, 16), (8, 32))]
calls = st.sampled_from(CALLS)


class History(RuleBasedStateMachine):
    """The backend always overflows on large values, which is not its fault. `fault` is."""

    def __init__(self):
        super().__init__()
        self.fault = self.accident = None
        self.may_be_blamed = False
        self.killed_in = set()
        self.run = GuardedRun()
        self.stack = contextlib.ExitStack()
        home = self.stack.enter_context(tempfile.TemporaryDirectory())
        self.stack.enter_context(mock.patch.dict(os.environ, ATTENTION_PACK_HOME=home))
        self.stack.enter_context(mock.patch.dict(vars(BACKENDS[NAME]), run=self.launch))
        status.forget()

    def teardown(self):
        self.stack.close()

    def launch(self, call, tile, overflow):
        if self.accident:
            self.accident()
        out = type(BACKENDS[NAME]).run(BACKENDS[NAME], call, tile, overflow)
        if self.fault:
            return self.fault(out, tile)
        return one_nan(out, tile) if call.value.max() > 50 else out

    def forward(self, layers):
        outs = self.run.evaluate(lambda: [dispatch.attend(REQUEST, call) for call in layers], CPU)
        return max(relative_error(out, right_output(call)) for out, call in zip(outs, layers, strict=True))

    def is_set_aside(self, call):
        return incidents.against(NAME, None, call) is not None

    @precondition(lambda self: not self.fault)
    @rule(call=calls, odd=st.lists(st.booleans(), min_size=1, max_size=4))
    def good_and_odd_calls(self, call, odd):
        assert self.forward([call._replace(value=call.value * 100) if each else call for each in odd]) < 1e-4

    @precondition(lambda self: not self.fault)
    @rule(call=calls)
    def a_good_call_runs_as_asked(self, call):
        if not self.is_set_aside(call):
            assert relative_error(dispatch.attend(Request(NAME, strict=True), call), right_output(call)) < 1e-4

    @precondition(lambda self: not self.fault)
    @rule(call=calls)
    def nan_inputs(self, call):
        self.run.evaluate(lambda: dispatch.attend(REQUEST, call._replace(key=call.key * torch.nan)), CPU)

    @rule(fault=st.sampled_from(FAULTS))
    def it_breaks(self, fault):
        self.fault, self.may_be_blamed = fault, True

    @precondition(lambda self: not self.fault)
    @rule(call=calls, fault=st.sampled_from(FAULTS), layers=st.integers(1, 4))
    def it_breaks_in_mid_run(self, call, fault, layers):
        assert self.forward([call] * layers) < 1e-4
        self.it_breaks(fault)
        assert self.forward([call] * layers) < 1e-4
        self.it_is_caught(call, layers)

    @precondition(lambda self: self.fault)
    @rule(call=calls, layers=st.integers(1, 4))
    def it_is_caught(self, call, layers):
        for _ in range(4):  # The last pass may have been longer, and put the spot check past this one's end.
            error = self.forward([call] * layers)
        assert error < 1e-4
        assert self.is_set_aside(call)

    @precondition(lambda self: self.may_be_blamed)
    @rule()
    def it_is_mended_and_brought_back(self):
        status.restore(CPU, NAME, for_good=True)
        self.fault, self.may_be_blamed = None, False

    @rule(call=calls, error=st.sampled_from([KeyboardInterrupt, torch.OutOfMemoryError]))
    def it_is_interrupted(self, call, error):
        with mock.patch.object(self, "accident", side_effect=error), contextlib.suppress(error):
            self.forward([call])

    @rule(number=st.integers(0, len(CALLS) - 1))
    def it_is_killed_in_a_first_launch_once(self, number):
        if number not in self.killed_in:
            self.killed_in.add(number)
            self.restart()
            with dying_in(incidents.marker_folder(CPU)) as self.accident:
                self.forward([CALLS[number]])
            self.accident = None
            self.restart()

    @rule()
    def restart(self):
        lasting = {incident.key for incident in incidents.standing(CPU) if incident.lasting}
        status.forget()
        self.run = GuardedRun()
        assert {incident.key for incident in incidents.standing(CPU)} == lasting

    @invariant()
    def only_the_guilty_are_set_aside(self):
        assert {incident.backend for incident in incidents.standing(CPU)} <= ({NAME} if self.may_be_blamed else set())


TestHistory = History.TestCase
TestHistory.settings = settings(max_examples=30, stateful_step_count=25, derandomize=True, deadline=None, database=None)
