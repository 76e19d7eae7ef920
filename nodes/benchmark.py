"""The benchmark node."""

from __future__ import annotations

import logging
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

import comfy.model_management
import comfy.samplers
import comfy.utils
import folder_paths
from comfy_api.latest import io
from comfy_execution.graph_utils import ExecutionBlocker

from ..attention_backends import status
from ..attention_backends.names import BACKEND_NAMES
from ..system.errors import UserError
from ..tools.benchmark import tables
from ..tools.benchmark.measure import DEFAULT_SECONDS, DEFAULT_SHAPES, MOST_SECONDS, measure
from ..tools.benchmark.remarks import remarks
from ..tools.benchmark.report import PRECISIONS, Report
from ..tools.harness import captures
from ..tools.harness.lineup import parse_backends
from ..tools.harness.shapes import NAMED_SHAPES, SHAPE_SYNTAX, parse_shapes
from ..tools.harness.workload import Workload
from .benchmarking.benchmark_model import Sampling, measure_model
from .output import capture_files, embedded_workflow, events
from .schema import CATEGORY

NO_CAPTURE = "none"
SUBFOLDER = "attention_pack"
CHART = "attention_pack_benchmark"  # names the report in the node's output, and among its properties
PROGRESS_STEPS = 1000
SPARE_BYTES = 2**30  # for the measuring process's own GPU context and its reference

log = logging.getLogger(__name__)


class AttentionPackBenchmark(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="AttentionPackBenchmark",
            display_name="Attention Benchmark",
            category=CATEGORY,
            description="Finds the fastest correct attention backend: on the shapes of well-known models, "
            "or on the connected model by sampling the same seed once per backend.",
            search_aliases=["attention speed", "compare attention"],
            is_output_node=True,
            inputs=[*_general_inputs(), *_sampling_inputs()],
            outputs=[
                io.Combo.Output(
                    "winner",
                    options=list(BACKEND_NAMES),
                    tooltip="The fastest correct backend. Connect it to the selector's backend.",
                ),
                io.Image.Output(
                    "contact_sheet",
                    tooltip="Each backend's image, and where it differs from sdpa's. Needs a model and a VAE.",
                ),
                io.String.Output("report", tooltip="The report as Markdown, to paste into a forum."),
            ],
            hidden=[io.Hidden.unique_id, io.Hidden.extra_pnginfo],
        )

    @classmethod
    def fingerprint_inputs(cls, capture: str | None = None, **_: Any) -> str:
        """A result is stale once a backend is set aside or brought back, the GPU is tuned, the captures change, or a
        report's files are deleted."""
        device = comfy.model_management.get_torch_device()
        files = capture_files.stamp(capture), capture_files.losses(_report_folder())
        return repr((status.set_aside(device), status.tuning_state(device)["when"], files))

    @classmethod
    def execute(
        cls,
        shapes: str,
        backends: str,
        seconds: float,
        capture: str,
        lowest_precision: str,
        vae: Any = None,
        **sampling: Any,
    ) -> io.NodeOutput:
        if lowest_precision not in PRECISIONS:
            raise UserError(f"lowest_precision must be one of {', '.join(PRECISIONS)}.")
        names = parse_backends([backends])
        bar = comfy.utils.ProgressBar(PROGRESS_STEPS)

        def progress(fraction: float, _: str = "") -> None:
            bar.update_absolute(round(fraction * PROGRESS_STEPS))

        sheet: Tensor | None = None
        captures_stamp = capture_files.stamp(capture)
        if wants_model(capture, {name for name, value in {**sampling, "vae": vae}.items() if value is not None}):
            report, sheet = measure_model(Sampling(**sampling), names, lowest_precision, vae, progress)
        else:
            workloads = (
                chosen_shapes(shapes) if capture == NO_CAPTURE else captures.find(capture_files.resolve(capture))
            )
            device = _make_room(workloads)
            cancelled = comfy.model_management.throw_exception_if_processing_interrupted
            report = measure(workloads, names, seconds, lowest_precision, device, progress, cancelled)

        files = _save(report)
        chart = {**report.as_dict(), "files": files, "remarks": remarks(report), "captures": captures_stamp}
        if cls.hidden:  # The contact sheet would otherwise embed the chart of the run before.
            embedded_workflow.set_property(cls.hidden.extra_pnginfo, cls.hidden.unique_id, CHART, chart)
        events.keep(events.OUTPUT, chart)
        text = tables.as_text(report)
        log.info("Attention Pack benchmark\n%s", text)
        return io.NodeOutput(
            report.winner or ExecutionBlocker("The benchmark found no winner. Its rows say why."),
            ExecutionBlocker(None) if sheet is None else sheet,
            tables.as_markdown(report),
            ui={CHART: [chart], "text": [text]},
        )


def chosen_shapes(text: str) -> list[Workload]:
    if not (workloads := parse_shapes([text])):
        raise UserError(f"No shape was given. Try {DEFAULT_SHAPES}.")
    return workloads


def wants_model(capture: str, connected: Container[str]) -> bool:
    missing = [name for name in ("model", "positive", "latent") if name not in connected]
    if len(missing) == 3 and "vae" not in connected and "negative" not in connected:
        return False
    if missing:
        raise UserError(f"To benchmark a model, also connect {' and '.join(missing)}. To time shapes, connect nothing.")
    if capture != NO_CAPTURE:
        raise UserError("Both a model and a capture are given. Set capture to none, or disconnect the model.")
    return True


def _make_room(workloads: Sequence[Workload]) -> str:
    """Unload only as many models as the measuring process needs the memory of. Returns its device."""
    device = comfy.model_management.get_torch_device()
    if device.type != "cuda":
        return "cpu"
    largest = max((each.input_bytes + 4 * each.query_bytes for each in workloads), default=0)
    comfy.model_management.free_memory(largest + SPARE_BYTES, device)
    comfy.model_management.soft_empty_cache()
    return str(device)


def _report_folder() -> Path:
    return Path(folder_paths.get_output_directory(), SUBFOLDER)


def _save(report: Report) -> list[dict[str, str]]:
    try:
        place = folder_paths.get_save_image_path(f"{SUBFOLDER}/benchmark", folder_paths.get_output_directory())
        folder, stem, counter = place[:3]
        files = {f"{stem}_{counter:05}_.json": report.as_json(), f"{stem}_{counter:05}_.md": tables.as_markdown(report)}
        for name, text in files.items():
            Path(folder, name).write_text(text, encoding="utf-8")
            capture_files.note_saved(_report_folder(), Path(folder, name))
    except OSError as error:
        report.notes.append(f"The report was not saved in the output folder: {error.strerror}.")
        return []
    return [{"filename": name, "subfolder": SUBFOLDER} for name in files]


def _general_inputs() -> list[io.Input]:
    return [
        io.String.Input(
            "shapes",
            default=DEFAULT_SHAPES,
            tooltip=f"Without a model: what to time. Any of {', '.join(NAMED_SHAPES)}; or {SHAPE_SYNTAX}.",
        ),
        io.String.Input(
            "backends",
            default="all",
            tooltip="all, or names such as fa2_triton, sage_triton. A minus leaves one out: all, -sdpa_math. "
            "sparse adds sparse attention at a few settings. sdpa always runs, as the baseline.",
        ),
        io.Float.Input(
            "seconds",
            default=DEFAULT_SECONDS,
            min=0.01,
            max=MOST_SECONDS,
            step=0.01,
            tooltip="Without a model: how long each backend is timed on each shape.",
        ),
        io.Combo.Input(
            "capture",
            options=[NO_CAPTURE, *capture_files.listed()],
            tooltip="Without a model: replay calls that the Capture node saved, in place of the shapes.",
        ),
        io.Combo.Input(
            "lowest_precision",
            options=list(PRECISIONS),
            default="int8",
            tooltip="The least exact kind of backend that may win. The others are still measured.",
        ),
    ]


def _sampling_inputs() -> list[io.Input]:
    sampler = comfy.samplers.KSampler
    return [
        io.Int.Input(
            "seed",
            default=0,
            min=0,
            max=2**64 - 1,
            control_after_generate=False,
            tooltip="With a model: the seed that every backend samples. Change it to measure again.",
        ),
        io.Int.Input("steps", default=8, min=2, max=1000, tooltip="With a model: the steps that each backend samples."),
        io.Float.Input("cfg", default=7.0, min=0.0, max=100.0, step=0.1, tooltip="With a model: as in KSampler."),
        io.Combo.Input(
            "sampler_name", options=sampler.SAMPLERS, default="euler", tooltip="With a model: as in KSampler."
        ),
        io.Combo.Input(
            "scheduler", options=sampler.SCHEDULERS, default="simple", tooltip="With a model: as in KSampler."
        ),
        io.Model.Input("model", optional=True, tooltip="The model to sample. Leave it unconnected to time shapes."),
        io.Conditioning.Input("positive", optional=True, tooltip="The prompt. Needed with a model."),
        io.Conditioning.Input("negative", optional=True, tooltip="The negative prompt. Without one, cfg is 1."),
        io.Latent.Input("latent", optional=True, tooltip="A latent of the size that you work at. Needed with a model."),
        io.Vae.Input("vae", optional=True, tooltip="Decodes the images for the contact sheet."),
    ]
