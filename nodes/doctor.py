"""The doctor as a node, which sees the very environment that ComfyUI runs in."""

from __future__ import annotations

import logging
from typing import Any

import comfy.model_management
from comfy_api.latest import io

from .. import __version__
from ..system.shell import SHELLS, current_shell
from ..tools.doctor.examine import examine_machine
from ..tools.doctor.trials import DEFAULT_SECONDS, LONGEST_SECONDS, Runner
from .output import events
from .schema import CATEGORY

logger = logging.getLogger(__name__)


class AttentionPackDoctor(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AttentionPackDoctor",
            display_name="Attention Doctor",
            category=CATEGORY,
            description="Checks the GPU, torch, Triton and ROCm, tries every attention backend, and gives the command "
            "that mends each fault. It changes nothing.",
            inputs=[
                io.Combo.Input(
                    "shell",
                    options=["auto", *SHELLS],
                    default="auto",
                    optional=True,
                    tooltip="The shell that you will paste the commands into. auto takes the one that started ComfyUI.",
                ),
                io.Int.Input(
                    "time_limit",
                    default=DEFAULT_SECONDS,
                    min=1,
                    max=LONGEST_SECONDS,
                    optional=True,
                    tooltip="Seconds that each test call may take, compiling included, before it counts as hung.",
                ),
            ],
            outputs=[io.String.Output(display_name="report", tooltip="The report as text, with user names hidden.")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> float:
        return float("nan")  # Equal to nothing, so never cached: the user runs it again after a fix.

    @classmethod
    def execute(cls, shell: str = "auto", time_limit: int = DEFAULT_SECONDS) -> io.NodeOutput:
        comfy.model_management.soft_empty_cache()  # The child processes need some of the GPU's memory.
        runner = Runner(time_limit, lambda step: comfy.model_management.throw_exception_if_processing_interrupted())
        report = examine_machine(current_shell(shell), runner, __version__, in_comfyui=True)
        logger.info("%s", report["text"])
        events.keep(events.OUTPUT, report)
        return io.NodeOutput(report["text"], ui={"attention_pack_doctor": [report]})
