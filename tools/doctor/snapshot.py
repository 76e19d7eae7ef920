"""All that the doctor knows of a machine. Its checks are pure functions of this."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...system.gpu import UNKNOWN, Gpu
from ...system.packages import TRITON_DISTRIBUTIONS, TorchBuild
from ...system.rocm_sdks import RocmSdk
from ...system.shell import Shell
from .display_adapters import Adapter
from .interpreter import Interpreter
from .log_header import NO_HEADER, Header
from .windows_tools import WindowsTools

WORKS, UNAVAILABLE, FAILED = "works", "unavailable", "failed"


@dataclass(frozen=True)
class TritonCache:
    path: str
    writable: bool = True
    takes_long_paths: bool = True  # whether this Triton gets past Windows' limit by itself


@dataclass(frozen=True)
class FlashAttn:
    extension: str | None = None  # the compiled flash_attn_2_cuda; the AMD Triton build has none
    archs: tuple[str, ...] = ()  # the Radeon targets in it, where they can be read


@dataclass(frozen=True)
class Proof:
    """The outcome of one real call of a backend."""

    name: str
    status: str
    detail: str = ""
    output: str = ""  # what a failed child printed last
    timed_out: bool = False

    @property
    def works(self) -> bool:
        return self.status == WORKS


@dataclass(frozen=True)
class Trials:
    """What child processes found. Each error is empty where the trial passed or was not made."""

    torch_error: str = ""
    unanswered: tuple[str, ...] = ()  # steps that ran out of time, and so show nothing
    seconds: float = 0  # that limit
    gpus: tuple[Gpu, ...] = ()
    no_gpu_reason: str = ""
    kernel_error: str = ""  # of torch's own simplest kernel
    distributed: bool = True
    triton_error: str = ""  # of its import
    helper_error: str = ""  # of Triton's own launcher, which compiles C; the bundled kernels do without it
    flash_extension_error: str = ""
    proofs: tuple[Proof, ...] = ()
    cured_by_empty_cache: str = ""  # a backend that failed with Triton's cache and worked without
    needs_experimental_aotriton: bool = False
    set_aside: Mapping[str, str] = field(default_factory=dict)  # by the guard: backend -> cause

    def proof(self, backend: str) -> Proof | None:
        return next((proof for proof in self.proofs if proof.name == backend), None)


@dataclass(frozen=True)
class Snapshot:
    system: str
    shell: Shell
    python: Interpreter
    pack: str  # this package's folder, which runs as a program
    cache: TritonCache
    environment: Mapping[str, str] = field(default_factory=dict)  # what the user set, of the variables that matter
    supplied: Mapping[str, str] = field(default_factory=dict)  # what the pack added
    set_by_comfyui: tuple[str, ...] = ()  # those of `environment` that are ComfyUI's own doing
    adapters: tuple[Adapter, ...] = ()
    packages: Mapping[str, str] = field(default_factory=dict)
    torch: TorchBuild | None = None
    torchs_triton: str | None = None  # the requirement in torch's own metadata, which only Linux has
    triton: bool = False  # whether `import triton` would find anything
    private_triton: str | None = None  # the version of the pack's own
    sdks: tuple[RocmSdk, ...] = ()
    compiler: str | None = None  # the C compiler that Triton will call, if it exists
    programs: Mapping[str, str] = field(default_factory=dict)  # those found on PATH
    windows_tools: WindowsTools | None = None
    kfd_denied: bool = False
    flash: FlashAttn | None = None
    stock_sage: bool = False  # sageattention 1.x with its own 128×64 tile
    zluda_files: bool = False  # ZLUDA lies beside this ComfyUI or is on PATH
    kitchen_wanted: str | None = None  # the comfy-kitchen that this ComfyUI pins
    in_comfyui: bool = False
    trials: Trials | None = None
    log: Header = NO_HEADER  # of the log that is being read

    @property
    def windows(self) -> bool:
        return self.windows_tools is not None

    @property
    def rocm(self) -> bool:
        return bool(self.torch and self.torch.hip)

    @property
    def gpu(self) -> Gpu | None:
        """The one that ComfyUI would use."""
        return self.trials.gpus[0] if self.trials and self.trials.gpus else None

    @property
    def card(self) -> Gpu | None:
        """The one to choose software for: the processor's graphics only where there is no other."""
        return min(self.trials.gpus if self.trials else (), key=lambda gpu: gpu.integrated, default=None)

    @property
    def vendor(self) -> str | None:
        """Of the card that advice is for: the one in the log, or else this machine's."""
        own = self.card or next(iter(self.adapters), None)
        return self.log.vendor or (own.vendor if own else "amd" if self.rocm else None)

    @property
    def card_name(self) -> str:
        own = self.card or next(iter(self.adapters), None)
        return self.log.name if self.log.vendor or not own else own.name

    @property
    def arch(self) -> str | None:
        """That card's target, where it can be told."""
        if self.log.vendor:
            return self.log.arch if self.log.vendor == "amd" else self.log.refused_arch or None
        if self.card and self.card.arch != UNKNOWN:
            return self.card.real_arch or self.card.arch
        return next((adapter.arch for adapter in self.adapters if adapter.arch and self.vendor == "amd"), None)

    @property
    def zluda(self) -> bool:
        """ZLUDA needs a CUDA torch on a Radeon, and shows itself only to a process that it has started."""
        if self.gpu:
            return self.gpu.zluda
        only_radeons = {adapter.vendor for adapter in self.adapters} == {"amd"}
        cuda = self.torch.cuda if self.torch else None
        # ComfyUI-Zluda installs the build for CUDA 11.8, which nothing brings by accident.
        intended = self.zluda_files or cuda == "11.8" or "TRITON_OVERRIDE_ARCH" in self.environment
        return bool(only_radeons and cuda and intended)

    @property
    def compiler_users(self) -> list[str]:
        """The installed packages that launch through Triton itself, and so need a C compiler."""
        flash_on_triton = self.rocm and self.flash and not self.flash.extension
        installed = {name: name in self.packages for name in ("sageattention", "sageattn3")}
        installed["flash_attn"] = bool(flash_on_triton)
        return [name for name, present in installed.items() if present and self.triton]

    @property
    def tritons(self) -> dict[str, str]:
        return {name: self.packages[name] for name in TRITON_DISTRIBUTIONS if name in self.packages}

    @property
    def pip_sdk(self) -> RocmSdk | None:
        return next((sdk for sdk in self.sdks if sdk.source == "pip"), None)
