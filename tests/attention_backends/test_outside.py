"""People's own backends, written against the first release."""

import sys

import torch

from attention_pack.attention_backends.backend import Limits
from attention_pack.attention_backends.dispatch import attend
from attention_pack.attention_backends.outside import Outside
from attention_pack.attention_backends.plan import Request
from attention_pack.attention_backends.registry import BACKENDS
from support.calls import normal_call, right_output
from support.hard_inputs import relative_error


class Mine(Outside):
    name, description = "xformers", "Takes the place of a file in adapters/"
    package, function = "torch.nn.functional", "scaled_dot_product_attention"
    limits = Limits(masks=True)

    def why_not_on(self, device):
        return None

    def run(self, call, tile, overflow):
        attention = self.module.scaled_dot_product_attention
        return attention(call.query, call.key, call.value, call.mask, call.dropout, call.causal, scale=call.scale)


def test_a_subclass_written_as_the_docs_say_runs(monkeypatch):
    monkeypatch.setitem(BACKENDS, Mine.name, Mine())
    call = normal_call(scale=0.2, causal=True)
    for _ in range(2):
        assert relative_error(attend(Request(Mine.name, strict=True), call), right_output(call)) < 0.002


def test_a_folder_that_another_package_made_is_not_an_old_install(tmp_path, monkeypatch):
    (tmp_path / "only_a_folder" / "cute").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(Mine, "package", "only_a_folder")
    assert Mine().why_unavailable(torch.device("cpu")) == "the only_a_folder package is not installed"
    sys.modules.pop("only_a_folder", None)
