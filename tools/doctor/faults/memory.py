"""Running out of memory. The stack says whose it was, and so what helps."""

from __future__ import annotations

from ..findings import Fault, Sign

_ENCODING = ":(encode_from_tokens|encode_token_weights)"
_ATTENDING = r":attention_\w+$"


def _out_of_gpu_memory(*under: str) -> tuple[Sign, ...]:
    return (
        Sign("out of memory. Tried to allocate", under=under),
        Sign("OutOfMemoryError: ", under=under),
        Sign("error: out of memory", under=under),
        Sign("Allocation on device", under=under),  # ComfyUI's allocator on NVIDIA
    )


ENCODER_ATTENTION = Fault(
    "memory-text-encoder-attention",
    "The text encoder's attention ran out of GPU memory",
    "It holds all its scores at once, which a long prompt or a picture in the prompt makes large. The model's selector "
    "does not reach the text encoder.",
    "Put Attention Selector (text encoder) after the CLIP loader. Or use a shorter prompt and smaller reference "
    "pictures, or set the loader's device to cpu.",
    signs=_out_of_gpu_memory(_ENCODING, _ATTENDING),
)
ENCODER = Fault(
    "memory-text-encoder",
    "The text encoder ran out of GPU memory",
    "It did so outside attention, so its weights are probably too large for what was free.",
    "Set the CLIP loader's device to cpu, or use the encoder's fp8 weights.",
    signs=_out_of_gpu_memory(_ENCODING),
    gives_way_to=(ENCODER_ATTENTION.id,),
)
VAE = Fault(
    "memory-vae",
    "The VAE ran out of GPU memory",
    "It works on the picture at full size. The model's selector does not reach the VAE.",
    "Use the tiled VAE node, with smaller tiles if it is in use. If the stack ends in attention, put Attention "
    "Selector (VAE) after the VAE's loader.",
    signs=_out_of_gpu_memory(r"comfy/sd\.py:(de|en)code(_tiled\w*)?$"),
)
WEIGHTS = Fault(
    "memory-weights",
    "The GPU's memory ran out while weights were loaded",
    "The model, its LoRAs or other programs take more than ComfyUI reckoned with. No attention backend changes that.",
    "Close other programs that use the GPU, use smaller weights, or start ComfyUI with --reserve-vram 2.",
    signs=_out_of_gpu_memory(":load_models_gpu$"),
    gives_way_to=(ENCODER.id, VAE.id),
)
GPU = Fault(
    "gpu-memory-full",
    "The GPU's memory is full",
    "Loaded models or other programs may hold it, the batch may be too large, or an attention without a fused kernel "
    "may have asked for all its scores at once.",
    "Unload the models, close other programs that use the GPU, and try again. If it was in a sampler, on a large "
    "image, choose auto in the selector.",
    signs=(*_out_of_gpu_memory(), Sign("you ran out of memory on your GPU"), Sign("Got an OOM, unloading")),
    gives_way_to=(ENCODER_ATTENTION.id, ENCODER.id, VAE.id, WEIGHTS.id),
)
SYSTEM = Fault(
    "system-memory-full",
    "The computer's own memory is full",
    "This is RAM and Windows' page file, not the GPU's memory. A model's file counts against them while it loads.",
    "Close other programs, let Windows manage the page file's size, and leave room for it on its drive.",
    signs=(
        Sign("os error 1455"),
        Sign("WinError 1455"),
        Sign("paging file is too small"),
        Sign("DefaultCPUAllocator: not enough memory"),
    ),
)
