"""Finds attention that runs outside the pack, by watching PyTorch's operators and not the pack's own counts."""

import traceback

from torch.utils._python_dispatch import TorchDispatchMode


class Census(TorchDispatchMode):
    """`outside` names the file of each fused attention, and of each softmax over scores."""

    def __init__(self):
        super().__init__()
        self.outside = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.__name__
        if "attention" in name or ("softmax" in name and args[0].ndim > 2):
            files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
            if not any("attention_backends" in file for file in files):
                self.outside.append(next(file for file in files if "comfy" in file.lower()))
        return operator(*args, **(kwargs or {}))
