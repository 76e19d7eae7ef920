"""The benchmark on a model: the same seed, sampled once per backend."""

from __future__ import annotations

import functools
import gc
import logging
import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import comfy.ldm.modules.attention
import comfy.model_management
import comfy.sample
import comfy.samplers

from ...attention_backends.adapters.sparse_triton import dense_name
from ...attention_backends.guard import incidents
from ...attention_backends.names import AUTO_NAMES, HOST, SPARSE_NAME
from ...attention_backends.outside import describe_error
from ...system.errors import UserError
from ...tools.benchmark.contact_sheet import contact_sheet
from ...tools.benchmark.report import Case, Report
from ...tools.harness import machine, sparse_peers
from ...tools.harness.lineup import PATCHED_SAGE, SPARSE_PEERS, asked_for, entrant, precision_of
from ...tools.harness.rejections import as_rejection, rejection_for
from ...tools.harness.row import BASELINE, FAILED, UNSUPPORTED, WRONG, Row
from ...tools.harness.session import Rejected
from ..patching.forward_pass.calls import ObservedCall, host_for
from ..patching.forward_pass.selection import Selection
from ..patching.forward_pass.sparse.sparsity import dense_steps_of
from ..patching.models import always_on
from ..patching.models.patch import observe, patch_model
from .step_clock import StepClock

WARM_UP_STEPS = 2  # The first compiles, and the second shows attention's share.
DECODED_FRAMES = 3  # of a video's latent
NO_ATTENTION = (
    "No attention call of this model was seen, so no backend can change its speed. "
    "Either the model has kernels of its own, or another node handles every call."
)

log = logging.getLogger(__name__)


class NoAttention(UserError):
    """Ends the whole benchmark, where other errors cost one row."""


@dataclass
class Sampling:
    """KSampler's inputs."""

    model: Any
    positive: Any
    latent: dict[str, Any]
    seed: int
    steps: int
    cfg: float
    sampler_name: str
    scheduler: str
    negative: Any = None

    def __post_init__(self) -> None:
        if self.steps < WARM_UP_STEPS:
            raise UserError(f"Timing a step takes at least {WARM_UP_STEPS} steps, not {self.steps}.")
        if self.negative is None:
            self.negative, self.cfg = self.positive, 1.0
        ratios = map(self.latent.get, ("downscale_ratio_spacial", "downscale_ratio_temporal"))
        self.start = comfy.sample.fix_empty_latent_channels(self.model, self.latent["samples"], *ratios)

    def describe(self) -> str:
        size = "×".join(map(str, _parts(self.start)[0].shape))
        return f"latent {size}, {self.steps} steps of {self.sampler_name}, cfg {self.cfg:g}, seed {self.seed}"

    def sample(self, model: Any, clock: StepClock, last_step: int | None = None) -> list[Tensor]:
        noise = comfy.sample.prepare_noise(self.start, self.seed, self.latent.get("batch_index"))
        settings = self.steps, self.cfg, self.sampler_name, self.scheduler, self.positive, self.negative, self.start
        options = {"last_step": last_step, "noise_mask": self.latent.get("noise_mask"), "seed": self.seed}
        with always_on.suspended():  # Otherwise ComfyUI's own row would be the setting's backend.
            latent = comfy.sample.sample(model, noise, *settings, callback=clock.tick, disable_pbar=True, **options)
        return _parts(latent)


def measure_model(
    sampling: Sampling, backends: Sequence[str], lowest_precision: str, vae: Any, progress: Callable[[float], None]
) -> tuple[Report, Tensor | None]:
    """The report, and with a VAE the contact sheet. `backends` start with the baseline."""
    device = sampling.model.load_device
    reasons = {
        **machine.unavailable(device, asked_for(backends)),
        PATCHED_SAGE: "it is only timed on shapes and captures",
    }
    reasons |= sparse_peers.unavailable(device)
    reasons |= {name: reasons[entrant(name).backend] for name in backends if entrant(name).backend in reasons}
    rows = [Row(name, precision_of(name)) for name in backends if name not in reasons]
    rows.insert(1, Row(HOST, host_for(comfy.ldm.modules.attention.optimized_attention).precision))
    latents: dict[str, list[Tensor]] = {}
    for index, row in enumerate(rows):

        def advance(steps: int, index: int = index) -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()
            progress((index + min(steps / (WARM_UP_STEPS + sampling.steps), 1)) / len(rows))

        advance(0)
        if (latent := _sample_row(row, sampling, advance)) is not None:
            latents[row.backend] = latent
            _compare(row, latent, latents.get(BASELINE))
        else:
            gc.collect()
            comfy.model_management.soft_empty_cache()

    case = Case(type(sampling.model.model).__name__, sampling.describe(), rows)
    notes = [f"{HOST} is the model as it is connected, with no backend chosen by this node."]
    if device.type != "cuda":
        notes.append("No NVIDIA or AMD GPU is in use, so the times say nothing about one.")
    unavailable = {name: reasons[name] for name in backends if name in reasons}
    report = Report("model", machine.machine_details(device), [case], unavailable, notes, lowest_precision)
    images = _decode(vae, latents, report.notes) if vae is not None else {}
    progress(1)
    return report, contact_sheet(case, images) if images else None


def _sample_row(row: Row, sampling: Sampling, advance: Callable[[int], None]) -> list[Tensor] | None:
    try:
        return _sample(row, sampling, advance)
    except (comfy.model_management.InterruptProcessingException, NoAttention):
        raise
    except Exception as error:
        rejection = as_rejection(error, row.backend, None)
        row.reject(rejection.status, rejection.detail)
        if rejection is not error and rejection.status == FAILED:
            log.warning("Attention Pack: sampling with %s failed", row.backend, exc_info=True)
    return None


def _sample(row: Row, sampling: Sampling, advance: Callable[[int], None]) -> list[Tensor]:
    device, runs = sampling.model.load_device, list[dict[str, Any]]()
    model = sampling.model
    if row.backend in SPARSE_PEERS:
        noise = model.get_model_object("model_sampling")
        dense_steps = dense_steps_of(noise, comfy.samplers.calculate_sigmas(noise, sampling.scheduler, sampling.steps))
        model = observe(model, functools.partial(_on_sparse_peer, row, dense_steps))
    elif row.backend != HOST:
        model = patch_model(model, Selection(**entrant(row.backend)._asdict()), on_report=runs.append)

    warm_up = StepClock(device, lambda step: advance(step + 1))
    sampling.sample(observe(model, warm_up.observe), warm_up, WARM_UP_STEPS)
    if not warm_up.saw_attention and row.backend == BASELINE:
        raise NoAttention(NO_ATTENTION)
    _count_calls(row, runs, device)

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    clock = StepClock(device, lambda step: advance(WARM_UP_STEPS + step + 1))
    latent = sampling.sample(model, clock)
    _count_calls(row, runs, device)
    if row.backend in SPARSE_PEERS and not row.ran:
        raise Rejected(UNSUPPORTED, "it takes only unmasked self attention with head size 128, in fp16 or bf16")
    if not clock.later_steps:
        raise Rejected(FAILED, f"{sampling.sampler_name} made a single step, and timing takes two; raise steps")
    row.set_times(clock.later_steps, warm_up.first_step, average=statistics.fmean)  # Caches skip steps.
    row.attention_share = warm_up.attention_share
    row.peak_bytes = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
    return latent


def _on_sparse_peer(row: Row, dense_steps: int, observed: ObservedCall, proceed: Callable[[], Tensor]) -> Tensor:
    """With as many dense steps as sparse_triton has."""
    if observed.step < dense_steps or sparse_peers.refusals(observed.call):
        return proceed()
    row.ran = [row.backend]
    return sparse_peers.run(row.backend, observed.call)


def _count_calls(row: Row, runs: list[dict[str, Any]], device: torch.device) -> None:
    """Of the last run. Raises Rejected if its time would be another backend's."""
    if not runs:
        return
    calls = Counter(runs[-1]["calls"])
    row.ran, row.detail = list(calls), " ".join(runs[-1]["notes"])
    backend = entrant(row.backend).backend
    as_asked = Counter({**runs[-1]["handed_over"], backend: calls[backend]})
    if backend == SPARSE_NAME:  # Its dense steps are no fallbacks.
        row.detail = runs[-1].get("sparse", {}).get("text", row.detail)
        as_asked[dense_name(device)] = calls[dense_name(device)]
    row.fallbacks = 0 if backend in AUTO_NAMES else calls.total() - as_asked.total()
    if row.fallbacks:
        if incident := next((each for each in incidents.standing(device) if each.backend == backend), None):
            raise rejection_for(incident)
        if not as_asked.total():
            raise Rejected(UNSUPPORTED, row.detail)


def _compare(row: Row, latent: list[Tensor], baseline: list[Tensor] | None) -> None:
    ours = torch.cat([part.double().flatten() for part in latent])
    if not ours.isfinite().all():
        row.reject(WRONG, f"the latent holds NaN or inf. {row.detail}")
    elif baseline is not None:
        expected = torch.cat([part.double().flatten() for part in baseline])
        row.set_error(math.inf if not expected.any() else ((ours - expected).norm() / expected.norm()).item())


def _decode(vae: Any, latents: dict[str, list[Tensor]], notes: list[str]) -> dict[str, Tensor]:
    """The first image of each batch; of a video, an early frame, which spares decoding all of it."""
    images = {}
    for backend, (latent, *_) in latents.items():
        comfy.model_management.throw_exception_if_processing_interrupted()
        try:
            decoded = vae.decode(latent[:1, :, :DECODED_FRAMES] if latent.ndim == 5 else latent[:1])
        except comfy.model_management.InterruptProcessingException:
            raise
        except Exception as error:
            notes.append(f"There is no contact sheet: the VAE failed ({describe_error(error)}). Is it this model's?")
            return {}
        if decoded.ndim < 4 or decoded.shape[-1] < 3:
            notes.append("There is no contact sheet, since this VAE does not decode to images.")
            return {}
        images[backend] = decoded.flatten(0, -4)[-1].cpu().clone()
    return images


def _parts(latent: Any) -> list[Tensor]:
    """Models for video with sound keep both in one latent, the video first."""
    return [part.cpu() for part in (latent.unbind() if latent.is_nested else [latent])]
