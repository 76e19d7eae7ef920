"""The selector and sampling in this process, for the tests of nodes/."""

import contextlib
import functools
from typing import NamedTuple

import torch

from attention_pack.nodes.output import events
from attention_pack.nodes.patching.forward_pass.selection import Selection
from attention_pack.nodes.patching.forward_pass.swaps import swapped
from attention_pack.nodes.patching.models import always_on
from attention_pack.nodes.patching.models.patch import patch_model
from sandbox.tiny_models import sample, tiny


class Sampled(NamedTuple):
    latent: torch.Tensor
    calls: dict
    notes: list


class Selected:
    """A patched model, and the reports of its selector."""

    def __init__(self, model, backend, **options):
        self.reports = []
        self.model = patch_model(model, Selection(backend, **options), on_report=self.reports.append)

    def sample(self, built, model=None, **options):
        """`model` is a clone of `self.model` that later nodes have patched."""
        latent = sample(built, model or self.model, **options)
        return Sampled(latent, self.reports[-1]["calls"], self.reports[-1]["notes"])


@contextlib.contextmanager
def under_always_on(backend, reports):
    """Adds to `reports` what a server would keep for the panel."""

    def keep(kind, report, _selection):
        if kind == events.ALWAYS_ON_RAN:
            reports.append(report)

    with swapped([(events, "keeper", keep)]), always_on.applied(backend):
        yield


@functools.cache
def unpatched(kind, **options):
    return sample(tiny(kind), **options)
