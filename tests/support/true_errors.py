"""Computes each sparse call of a sampling run exactly as well; and windows and tiles for such a run."""

from dataclasses import dataclass

import torch

from attention_pack.attention_backends import attention
from attention_pack.nodes.patching.forward_pass.evaluation import current
from attention_pack.nodes.patching.models.patch import observe

from comfy_extras.nodes_context_windows import ContextWindowsManualNode


@dataclass
class TrueErrors:
    """`model` is a clone that fills `heads`: for each sparse call, its heads' errors over all rows."""

    model: object

    def __post_init__(self):
        self.heads = []
        self.model = observe(self.model, lambda *args: self._compare(*args))

    def _compare(self, observed, proceed):
        lessons = len(current.evaluation.lessons)
        out = proceed()
        if len(current.evaluation.lessons) > lessons:
            exact = attention(*observed.call.tensors, backend="sdpa").float()
            self.heads.append(((out - exact).norm(dim=(2, 3)) / exact.norm(dim=(2, 3))).flatten())
        return out

    def all(self):
        return torch.cat(self.heads).cpu()


def in_windows(model, schedule, length, overlap):
    """ComfyUI's context windows, in frames of the latent."""
    return ContextWindowsManualNode.execute(model, length, overlap, schedule, 1, False, "pyramid", 2, False)[0]


def in_tiles(model, width, shifts):
    """Like another pack's tiles, which tell nobody where they lie. At each pass they are moved by the next shift."""
    model = model.clone()

    def tiled(apply_model, inputs):
        shift = next(shifts)
        tiles = inputs["input"].roll(shift, -1).split(width, -1)
        return torch.cat([apply_model(tile, inputs["timestep"], **inputs["c"]) for tile in tiles], -1).roll(-shift, -1)

    model.set_model_unet_function_wrapper(tiled)
    return model
