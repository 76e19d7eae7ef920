"""The general answer, for trouble in attention that no other fault explains."""

from __future__ import annotations

from dataclasses import replace

from .. import remedies
from ..advice import OUR_FLASH, OUR_KITCHEN, OUR_SAGE, Sentence, with_backends
from ..findings import WARNING, Fault
from ..log_suspects import COMFYUI, NODE_PACK, OURS, PACKAGE, UNNAMED, Suspect

ERROR_IN_ATTENTION = Fault(
    "attention-error",
    "An error came through {}",
    "The doctor does not know this error. It arose there, or in what was handed to it.",
    (),
    remedies.pack("doctor"),
)
WARNING_IN_ATTENTION = Fault(
    "attention-warning",
    "A warning about {}",
    "The run goes on, but that attention probably does not serve those calls, and a slower one does.",
    (),
    severity=WARNING,
)
_IN_A_NODE = "Where a node's own option or a patch node chooses it, choose sdpa there or bypass that node."
_IN_ITS_PLACE = with_backends("For speed, put the Attention Selector after the model, and choose {quantised}.")
_ROUND_A_PACKAGE: dict[str, Sentence] = {
    "sageattention": OUR_SAGE,
    "sageattn3": OUR_SAGE,
    "flash_attn": OUR_FLASH,
    "comfy_kitchen": OUR_KITCHEN,
    "xformers": with_backends("Start ComfyUI with --disable-xformers, and choose {exact} in the selector."),
}
_ROUND_THE_REST: dict[str, tuple[Sentence, ...]] = {
    NODE_PACK: ("Update that pack. If it stays, bypass its attention node, or choose sdpa in it.", _IN_ITS_PLACE),
    COMFYUI: (
        "Put the Attention Selector after the model, and choose auto: it goes on to another backend when one fails. "
        "The text encoder and the VAE have selectors of their own. If it stays, bypass the nodes that patch the model "
        "one by one, and check that the model, its LoRAs and its text encoder belong together.",
    ),
    OURS: ("Choose sdpa in the selector, with strict off. If the message names no cause, report it with this log.",),
    UNNAMED: ("Update the nodes that patch or choose attention. If it stays, bypass them one by one.", _IN_ITS_PLACE),
}


def fault_for(suspect: Suspect, is_error: bool) -> Fault:
    general = ERROR_IN_ATTENTION if is_error else WARNING_IN_ATTENTION
    name = f"the attention of {suspect.name}" if suspect.kind == NODE_PACK else suspect.name
    if suspect.kind == PACKAGE:
        caller = f"{suspect.caller} asks for it: choose sdpa in its node, or bypass that node."
        fix = (caller if suspect.caller else _IN_A_NODE, _ROUND_A_PACKAGE.get(suspect.name, _IN_ITS_PLACE))
        return replace(general, title=general.title.format(name), fix=fix if suspect.caller else fix[::-1])
    return replace(general, title=general.title.format(name), fix=_ROUND_THE_REST[suspect.kind])
