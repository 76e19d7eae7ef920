"""Stands in for Raylight's hook, for Ray's actors and for xDiT's ring, as their sources behave."""

import contextlib
import contextvars
import importlib.machinery
import pickle
import types

import torch

INNER_ATTENTION_KEY = "raylight_inner_attention"
classes = {}
current = contextvars.ContextVar("current", default=None)
active_inner_attention = current.get


def register_inner_attention(name):
    assert ":" in name
    assert name not in classes
    return lambda cls: classes.setdefault(name, cls)


def create_inner_attention(name, **keywords):
    return classes[name](**keywords)


def set_inner_attention(model, processor):
    model = model.clone()
    model.model_options["transformer_options"][INNER_ATTENTION_KEY] = processor
    return model


@contextlib.contextmanager
def inner_attention_scope(processor, transformer_options):
    token = current.set(processor and (processor, transformer_options))
    yield
    current.reset(token)


class InnerAttentionDispatcher:
    def scope(self, processor, transformer_options):
        return inner_attention_scope(processor, transformer_options)


def ring(query, key, value, group, attn_type, attn_processor):
    """`group` is the number of blocks here."""
    assert attn_type is None
    blocks = zip(key.chunk(group, 1), value.chunk(group, 1), strict=True)
    outs, lses = zip(
        *(attn_processor(query, *block, softmax_scale=None, causal=False) for block in blocks), strict=True
    )
    return (torch.stack(outs) * torch.stack(lses).softmax(0).mT[..., None]).sum(0).to(query.dtype)


def attention(ring_degree, query, key, value, heads, **_):
    """As Raylight's Wan calls it: without the model's options."""
    with InnerAttentionDispatcher().scope(None, {}):
        processor, options = active_inner_attention()
        tensors = (tensor.unflatten(2, (heads, -1)) for tensor in (query, key, value))
        keywords = {"group": ring_degree, "attn_type": "FA", "attn_processor": None}
        return processor(ring, *tensors, transformer_options=options, **keywords).flatten(2)


class Actor:
    def __init__(self, model):
        self.model = model
        self.model_function_runner = types.SimpleNamespace(remote=self._run)

    def _run(self, function, *arguments):
        assert not function.__closure__
        alone = types.FunctionType(function.__code__, {})  # A worker cannot import the function's module.
        self.model = alone(self.model, *pickle.loads(pickle.dumps(arguments)))


def modules(hook):
    """For sys.modules."""
    found = {name: types.ModuleType(name) for name in ("ray", "raylight", "raylight.distributed_modules")}
    for name, module in found.items():
        module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    found["ray"].get = list
    found["raylight.distributed_modules"].inner_attention = hook
    return {**found, "raylight.distributed_modules.inner_attention": hook}
