"""Each broken set-up gets its own fault, no other, and the command for its Python and shell."""

import itertools
import re
from dataclasses import replace

import pytest

from attention_pack.system.gpu import named
from attention_pack.system.packages import TorchBuild
from attention_pack.tools.doctor.diagnosis import diagnose
from attention_pack.tools.doctor.display_adapters import Adapter
from attention_pack.tools.doctor.faults import FAULTS
from attention_pack.tools.doctor.snapshot import FAILED, UNAVAILABLE, FlashAttn, Proof, Trials
from attention_pack.tools.doctor.windows_tools import Library
from support.machines import GEFORCE_DESKTOP, MSVC, PORTABLE, RADEON_LINUX, RADEON_WINDOWS, changed

PYTHON = PORTABLE + r"\python.exe -s"
PIP = PYTHON + " -m pip"
DESKTOP_PIP = r'& "${env:USERPROFILE}\Documents\ComfyUI\.venv\Scripts\python.exe" -m pip'
LINUX_PIP = '"$HOME"/comfy/venv/bin/python -m pip'
AMD = "--index-url https://repo.amd.com/rocm/whl-multi-arch/"
TEN = "--index-url https://stable.repo.amd.com/rocm/whl-next/"
RADEON_TORCH = f'{TEN} "torch[device-gfx1201]" "torchvision[device-gfx1201]" torchaudio'
SAME_TORCH = f'{PIP} install --force-reinstall {AMD} "torch[device-gfx1201]==2.12.0+rocm7.14.0"'
REINSTALL = "-m pip install --force-reinstall --index-url"
PACK = PYTHON + r" C:\ai\ComfyUI\custom_nodes\pack"
BUILD = PACK + " build-ck"
PRIVATE = PACK + " private-triton"
STABLE = PRIVATE + " --release 3.6"
SAGE = {"sageattention": "1.0.6"}
BLIND = Trials()
EXTENSION = FlashAttn("flash_attn_2_cuda.pyd")
ZLUDA = replace(named("gfx1030"), name="AMD Radeon RX 6800 [ZLUDA]", arch="unknown", zluda=True)
CORE = replace(RADEON_WINDOWS.sdks[0], root=PORTABLE + r"\Lib\site-packages\_rocm_sdk_core")
NO_FLASH_SDPA = (Proof("sdpa_flash", FAILED, "RuntimeError: No available kernel"),)
LATE_SDPA_ERROR = tuple(
    Proof(name, FAILED, "CUDA error: invalid argument Search for `hipErrorInvalidValue'")
    for name in ("sdpa", "sdpa_flash")
)
RYZEN = replace(named("gfx1036"), integrated=True)


def radeon(**changes):
    return changed(RADEON_WINDOWS, **changes)


def geforce(**changes):
    return changed(GEFORCE_DESKTOP, **changes)


def linux(**changes):
    return changed(RADEON_LINUX, **changes)


def zluda(**changes):
    """As ComfyUI-Zluda's installer leaves it, seen from the doctor's node."""
    installed = radeon(
        torch=TorchBuild("2.7.0+cu118", cuda="11.8"),
        packages={"triton-windows": None, "triton": "3.4.0"},
        adapters=(Adapter("amd", "AMD Radeon RX 6800"),),
        zluda_files=True,
        trials={"gpus": (replace(ZLUDA, arch="gfx1030"),)},
    )
    return changed(installed, **changes)


BROKEN = [
    ("no-answer", radeon(trials=Trials(unanswered=("torch",), seconds=1)), PACK + " doctor --time-limit 600"),
    ("no-answer", radeon(trials=Trials(unanswered=("GPU",), seconds=600)), "--time-limit 3600"),
    ("no-answer", radeon(trials={"unanswered": ("Triton",)}), "--time-limit"),
    ("no-answer", radeon(trials={"proofs": (Proof("sdpa_flash", FAILED, timed_out=True),)}), "--time-limit"),
    ("system-memory-full", radeon(trials=Trials(torch_error="OSError: [WinError 1455] Error loading")), None),
    ("gpu-driver", radeon(trials={"kernel_error": "CUDA error: device(s) is/are busy or unavailable"}), None),
    (
        "no-kernels-for-gpu",
        linux(
            environment={"HSA_OVERRIDE_GFX_VERSION": "10.3.0"},
            trials={"kernel_error": "HIP error: invalid device function"},
        ),
        "unset HSA_OVERRIDE_GFX_VERSION",
    ),
    ("triton-too-old", zluda(), STABLE),
    ("triton-may-freeze", zluda(private_triton="3.8.0"), STABLE),
    ("triton-may-freeze", radeon(trials={"gpus": (named("gfx1031"),)}), STABLE),
    (
        "triton-too-old",
        radeon(private_triton="3.8.0", trials={"gpus": (named("gfx1170"),)}),
        PRIVATE + " --release 3.9",
    ),
    ("zluda-outside", zluda(private_triton="3.6.0", zluda_files=False, trials=BLIND), None),
    ("zluda-outside", zluda(private_triton="3.6.0", torch={"cuda": "12.4"}, trials=BLIND), None),
    (
        "torch-other-runtime",
        radeon(torch=TorchBuild("2.12.0+cpu"), packages={"torch-directml": "0.2"}, trials=BLIND),
        None,
    ),
    ("zluda-outside", zluda(private_triton="3.6.0", trials=Trials(no_gpu_reason="Found no NVIDIA driver")), None),
    ("zluda-libraries", zluda(private_triton="3.6.0", trials={"kernel_error": "CUBLAS_STATUS_NOT_SUPPORTED"}), None),
    (
        "triton-wrong-target",
        radeon(environment={"TRITON_OVERRIDE_ARCH": "gfx1200"}),
        'set "TRITON_OVERRIDE_ARCH=gfx1201"',
    ),
    ("card-unsupported", radeon(trials={"gpus": (named("gfx1010"),)}), None),
    (
        "backend-set-aside",
        radeon(trials={"set_aside": {"sage_triton": "returned NaN"}}),
        PACK + " tune --restore sage_triton",
    ),
    (
        "sdpa-kernels-missing",
        radeon(packages={"amd-torch-device-gfx1201": "2.12.0+rocm7.14.0"}, trials={"proofs": LATE_SDPA_ERROR}),
        f'{PIP} install {AMD} "torch[device-gfx1201]==2.12.0+rocm7.14.0"',
    ),
    ("sdpa-kernels-missing", linux(trials={"proofs": LATE_SDPA_ERROR}), None),
    ("triton-helper", radeon(packages=SAGE, trials={"helper_error": "CalledProcessError"}), None),
    (
        "kitchen-outdated",
        geforce(packages={"comfy-kitchen": "0.2.9"}, kitchen_wanted="0.2.31"),
        "install --no-deps 'comfy-kitchen==0.2.31'",
    ),
    (
        "kitchen-no-attention",
        radeon(
            packages={"comfy-kitchen": "0.2.44"},
            trials={"gpus": (named("gfx1201"), RYZEN), "proofs": (Proof("comfy_kitchen", UNAVAILABLE),)},
        ),
        'set "HIP_VISIBLE_DEVICES=0"',
    ),
    ("torch-missing", radeon(torch=None, trials=BLIND), RADEON_TORCH),
    ("torch-broken", radeon(trials=Trials(torch_error="the process died with exit code 0xC0000139")), SAME_TORCH),
    ("torch-cpu", radeon(torch=TorchBuild("2.12.0+cpu"), trials=BLIND), RADEON_TORCH),
    (
        "torch-cpu",
        geforce(torch=TorchBuild("2.10.0"), adapters=(Adapter("nvidia", "GeForce GTX 1080"),), trials=BLIND),
        f"{REINSTALL} https://download.pytorch.org/whl/cu126 torch torchvision torchaudio",
    ),
    ("torch-wrong-vendor", radeon(torch=TorchBuild("2.12.0+cu130", cuda="13.0"), trials=BLIND), RADEON_TORCH),
    (
        "torch-wrong-vendor",
        linux(adapters=GEFORCE_DESKTOP.adapters, trials=BLIND),
        f"{REINSTALL} https://download.pytorch.org/whl/cu130 torch torchvision torchaudio",
    ),
    ("no-kernels-for-gpu", radeon(trials={"kernel_error": "HIP error: invalid device function"}), SAME_TORCH),
    ("gpu-memory-full", radeon(trials={"kernel_error": "HIP error: out of memory"}), None),
    ("pip-missing", linux(python={"pip": False}), "python -m ensurepip"),
    ("gpu-hidden", radeon(environment={"HIP_VISIBLE_DEVICES": "1"}, trials=BLIND), 'set "HIP_VISIBLE_DEVICES="'),
    ("gpu-no-access", linux(kfd_denied=True, trials=BLIND), 'sudo usermod -aG render,video "$(id -un)"'),
    ("gpu-driver", radeon(trials=Trials(no_gpu_reason="No HIP GPUs are available")), None),
    ("no-gpu", linux(adapters=(), trials=BLIND), None),
    (
        "integrated-gpu-first",
        radeon(trials={"gpus": (RYZEN, named("gfx1201"))}),
        'set "HIP_VISIBLE_DEVICES=1"',
    ),
    ("triton-missing", radeon(triton=False, packages={"triton-windows": None}), PRIVATE),
    ("triton-several", radeon(packages={"triton": "3.7.0"}), f"{PIP} uninstall -y triton\n{PIP} install --force"),
    ("triton-too-old", radeon(packages={"triton-windows": "3.5.1"}, torch={"version": "2.9.1"}), PRIVATE),
    (
        "triton-mismatch",
        radeon(packages={"triton-windows": "3.6.0.post25"}),
        f'{PIP} install --force-reinstall --no-deps "triton-windows>=3.7,<3.8"',
    ),
    ("triton-mismatch", geforce(torch={"version": "2.8.0"}, packages={"triton-windows": "3.7.0"}), "private-triton"),
    ("triton-match-unknown", radeon(torch={"version": "2.31.0"}), None),
    ("triton-broken", radeon(trials={"triton_error": "ImportError"}), f"{PIP} install --force-reinstall --no-deps"),
    ("triton-interpreting", geforce(environment={"TRITON_INTERPRET": "1"}), "$env:TRITON_INTERPRET = $null"),
    (
        "cache-stale",
        radeon(trials={"cured_by_empty_cache": "fa2_triton"}),
        r'rmdir /s /q "%USERPROFILE%\.triton\cache"',
    ),
    (
        "cache-stale",
        radeon(
            trials={"cured_by_empty_cache": "fa2_triton"},
            environment={"TRITON_CACHE_DIR": r"D:\mine"},
            cache={"path": r"D:\mine"},
        ),
        r'set "TRITON_CACHE_DIR=D:\mine-new"',
    ),
    ("cache-unwritable", radeon(cache={"writable": False}), r'set "TRITON_CACHE_DIR=C:\triton-cache"'),
    (
        "cache-path-too-long",
        geforce(cache={"path": "D:\\" + "x" * 100, "takes_long_paths": False}),
        r"reg add HKLM\SYSTEM\CurrentControlSet\Control\FileSystem /v LongPathsEnabled /t REG_DWORD /d 1 /f",
    ),
    (
        "python-headers",
        radeon(packages=SAGE, python={"headers": False, "libs": False}),
        rf"curl.exe -fL -o {PORTABLE}\python-headers.zip https://www.nuget.org/api/v2/package/python/3.12.10",
    ),
    ("python-headers", linux(flash=FlashAttn(), python={"headers": False}), "sudo apt install python3.12-dev"),
    ("compiler-variable", radeon(packages=SAGE, environment={"CC": "cl"}), 'set "CC="'),
    ("compiler-variable", geforce(packages=SAGE, environment={"CC": "cl.exe;"}, compiler=None), "$env:CC = $null"),
    (
        "compiler-missing",
        linux(packages=SAGE, compiler=None, programs={"apt": None, "dnf": "dnf"}),
        "sudo dnf install gcc-c++",
    ),
    ("msvc-missing", radeon(packages=SAGE, windows_tools={"msvc": None}), "Microsoft.VisualStudio.Workload.VCTools"),
    (
        "msvc-missing",
        radeon(packages=SAGE, windows_tools={"windows_sdk": None}),
        "Microsoft.VisualStudio.2022.BuildTools",
    ),
    (
        "vc-runtime",
        radeon(windows_tools={"runtime": (Library(PORTABLE + r"\vcruntime140.dll", (14, 38)),)}),
        rf"copy /y C:\Windows\System32\vcruntime140.dll {PORTABLE}",
    ),
    ("rocm-placeholder", linux(packages={"rocm": "0.1.0"}), f"{LINUX_PIP} uninstall -y rocm"),
    ("rocm-shadowed", radeon(environment={"HIP_PATH": "C:\\Program Files\\AMD\\ROCm\\6.2\\"}), 'set "HIP_PATH="'),
    (
        "hsa-override-ignored",
        radeon(environment={"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}),
        'set "HSA_OVERRIDE_GFX_VERSION="',
    ),
    (
        "zluda-arch",
        radeon(
            torch=TorchBuild("2.12.0", cuda="11.8"),
            adapters=(Adapter("amd", "AMD Radeon RX 6800"),),
            trials={"gpus": (ZLUDA,)},
        ),
        'set "TRITON_OVERRIDE_ARCH=gfx1030"',
    ),
    (
        "aotriton-off",
        radeon(trials={"proofs": NO_FLASH_SDPA, "needs_experimental_aotriton": True}),
        'set "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1"',
    ),
    ("aotriton-missing", radeon(trials={"proofs": NO_FLASH_SDPA}), "pack bench"),
    ("distributed-missing", radeon(trials={"distributed": False}), None),
    ("flash-other-torch", radeon(flash=EXTENSION, trials={"flash_extension_error": "ImportError"}), BUILD),
    (
        "flash-other-torch",
        geforce(flash=EXTENSION, trials={"flash_extension_error": "x"}),
        f"{DESKTOP_PIP} uninstall -y flash-attn",
    ),
    ("flash-other-gpu", radeon(flash=replace(EXTENSION, archs=("gfx942",))), BUILD),
    ("flash-other-gpu", radeon(flash=EXTENSION, packages={"flash-attn": "2.8.4+ck.gfx1100.torch2.12"}), BUILD),
    (
        "flash-ck-hidden",
        radeon(flash=EXTENSION, environment={"FLASH_ATTENTION_TRITON_AMD_ENABLE": "TRUE"}),
        'set "FLASH_ATTENTION_TRITON_AMD_ENABLE="',
    ),
    (
        "flash-no-aiter",
        radeon(flash=FlashAttn(), trials={"proofs": (Proof("flash_attn", UNAVAILABLE, "(No module named 'aiter')"),)}),
        BUILD + " --backend triton",
    ),
    ("sage-stock-tile", radeon(stock_sage=True), None),
    (
        "backend-fails",
        radeon(trials={"proofs": (Proof("sage_triton", FAILED, "it returned NaN or inf"),)}),
        None,
    ),
    ("build-no-devel", radeon(sdks=(CORE,)), f'{PIP} install {AMD} "rocm[libraries,devel]==7.14.0"'),
    (
        "build-no-devel",
        radeon(
            sdks=(CORE,),
            torch={"version": "2.12.0+rocm7.11.0a20260121"},
            packages={"rocm-sdk-libraries-gfx120x-all": "7.11.0a20260121"},
        ),
        "--index-url https://rocm.nightlies.amd.com/v2/gfx120X-all/",
    ),
    ("build-msvc-old", radeon(windows_tools={"msvc": replace(MSVC, version="14.42.34433")}), "BuildTools"),
    ("build-long-paths", radeon(windows_tools={"long_paths": False}), "LongPathsEnabled"),
    ("build-path", radeon(python={"executable": r"C:\my ai\python.exe"}), None),
    ("build-code-page", radeon(windows_tools={"code_page": "936"}), 'set "PYTHONUTF8=1"'),
    ("build-sccache", linux(environment={"PYTORCH_NVCC": "sccache hipcc"}), "pack build-ck"),
    ("build-wrong-linker", radeon(programs={"link": r"C:\Program Files\Git\usr\bin\link.exe"}), BUILD),
]


def found(snapshot):
    return [finding.id for finding in diagnose(snapshot)]


@pytest.mark.parametrize(
    "snapshot",
    [
        RADEON_WINDOWS,
        RADEON_LINUX,
        GEFORCE_DESKTOP,
        linux(torch={"version": "2.13.0"}, torchs_triton="triton==3.8.0+git4c", packages={"triton-rocm": "3.8.0"}),
        radeon(packages={"triton-windows": "3.6.0.post25"}, trials={"gpus": (named("gfx1030"),)}),
        radeon(private_triton="3.6.0", trials={"gpus": (named("gfx1030"),)}),
        radeon(python={"headers": False, "libs": False}, windows_tools={"msvc": None}, compiler=None),
        linux(python={"headers": False}, compiler=None),
        radeon(torch={"version": "2.9.1+rocm7.2"}, packages={"triton-windows": "3.6.0.post26"}),
        radeon(triton=False, packages={"triton-windows": None}, private_triton="3.8.0"),
        zluda(private_triton="3.6.0", environment={"TRITON_OVERRIDE_ARCH": "gfx1030"}),
        geforce(packages={"comfy-kitchen": "0.2.44"}, kitchen_wanted="0.2.31"),
        radeon(environment={"CC": "clang-cl", "ROCM_HOME": RADEON_WINDOWS.sdks[0].root}),
        radeon(flash=replace(EXTENSION, archs=("gfx1100", "gfx1201"))),
        radeon(flash=FlashAttn(), environment={"FLASH_ATTENTION_TRITON_AMD_ENABLE": "TRUE"}),
        radeon(packages={"triton-windows": None, "triton": "3.7.0+rocm7.14"}),
        geforce(stock_sage=True, cache={"path": "D:\\" + "x" * 100}),
        linux(environment={"HSA_OVERRIDE_GFX_VERSION": "11.0.0", "HIP_PATH": "/opt/rocm"}),
    ],
)
def test_a_healthy_machine_has_no_findings(snapshot):
    assert found(snapshot) == []


@pytest.mark.parametrize(("fault", "snapshot", "command"), BROKEN, ids=[row[0] for row in BROKEN])
def test_a_broken_machine_gets_its_fault_and_its_command(fault, snapshot, command):
    assert found(snapshot) == [fault]
    commands = "\n".join(diagnose(snapshot)[0].commands)
    assert command in commands if command else not commands


def test_windows_with_no_rocm_at_all():
    snapshot = radeon(sdks=(), compiler=None, packages={"rocm": None, "rocm-sdk-core": None, **SAGE})
    assert found(snapshot) == ["rocm-sdk-missing", "build-no-devel"]
    assert diagnose(snapshot)[0].commands == (
        f'{PIP} install {AMD} "rocm[libraries,devel]==7.14.0"',
        f"{PYTHON} -m rocm_sdk init",
    )


def test_a_triton_that_dropped_the_card():
    snapshot = radeon(
        packages={"triton-windows": "3.9.0"}, torch={"version": "2.31.0"}, trials={"gpus": (named("gfx1030"),)}
    )
    assert found(snapshot) == ["triton-too-new", "triton-match-unknown"]
    assert diagnose(snapshot)[0].commands == (STABLE,)


def test_another_package_gets_the_triton_that_goes_with_torch():
    (missing,) = (fault for fault in FAULTS if fault.id == "triton-missing")
    assert missing.found(geforce(packages={"triton-windows": None})).commands == (
        f"{DESKTOP_PIP} install --no-deps 'triton-windows>=3.6,<3.7'",
    )
    assert missing.found(linux(packages={"triton-rocm": None}, python={"pip": False, "uv": "uv"})).commands == (
        'uv pip install --python "$HOME"/comfy/venv/bin/python --no-deps '
        "--index-url https://download.pytorch.org/whl/rocm7.2 'triton-rocm>=3.6,<3.7'",
    )


def test_the_linux_triton_on_windows():
    snapshot = radeon(packages={"triton-windows": None, "triton": "3.7.0"}, trials={"triton_error": "ImportError"})
    assert found(snapshot)[0] == "triton-not-for-windows"


def test_a_childs_error_is_read_like_a_log_and_its_cause_comes_first():
    error = "hip_utils.c:2: error: include file 'hip/hip_runtime.h' not found\nCalledProcessError: exit status 1"
    snapshot = radeon(packages=SAGE, trials={"helper_error": error, "proofs": (Proof("sageattention", FAILED, "x"),)})
    assert found(snapshot) == ["rocm-sdk-missing", "backend-fails", "triton-helper"]


def test_a_backend_with_no_code_for_the_card_is_no_reason_to_replace_torch():
    proofs = (Proof("flash_attn", FAILED, "CUDA error: no kernel image is available for execution on the device"),)
    assert found(geforce(flash=EXTENSION, trials={"proofs": proofs})) == ["flash-other-gpu", "backend-fails"]


def test_aotriton_is_a_fault_only_where_comfyui_will_not_switch_it_on():
    terminal = radeon(trials={"needs_experimental_aotriton": True})
    switched_off = changed(terminal, environment={"TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL": "0"})
    snapshots = (terminal, changed(terminal, in_comfyui=True), switched_off)
    assert [diagnose(snapshot)[0].severity for snapshot in snapshots] == ["note", "warning", "warning"]


def replaces_torch(command):
    forced = re.search(r"(uninstall|--force-reinstall).* ['\"]?torch\b", command)
    return bool(forced or re.search(r" install .* ['\"]?torch(\[[\w-]+\])?(?![\w\[-]|==)", command))


def test_the_pattern_for_replacing_torch():
    assert all(map(replaces_torch, diagnose(radeon(torch=TorchBuild("2.12.0+cpu"), trials=BLIND))[0].commands))


@pytest.mark.parametrize("machine", [radeon, linux, geforce, zluda])
def test_a_torch_that_works_is_never_replaced(machine):
    """Whatever its release and its Triton, and whatever a backend or a log says."""
    every_sign = "\n".join(sign.words for fault in FAULTS for sign in fault.signs)
    for torch, triton in itertools.product(
        ["2.7.0", "2.9.1", "2.12.0+cu130", "2.16.0"], [None, "3.4.0", "3.6.0", "3.9.0"]
    ):
        snapshot = machine(
            torch={"version": torch},
            triton=bool(triton),
            packages={"triton-rocm": None, "triton-windows": None, "triton": triton, "amd-torch-device-gfx1100": "1"},
            trials={"proofs": (Proof("sageattention", FAILED, every_sign),)},
        )
        findings = [*diagnose(snapshot), *(fault.found(replace(snapshot, trials=None)) for fault in FAULTS)]
        commands = [command for finding in findings for command in finding.commands]
        pins = {pin for command in commands for pin in re.findall(r"\btorch(?:\[.*\])?==([\w.+]+)", command)}
        assert (list(filter(replaces_torch, commands)), pins - {torch}) == ([], set())


def test_zludas_torch_and_triton_stay_even_where_they_fail():
    snapshot = zluda(trials=Trials(torch_error="OSError: [WinError 126] cublas64_11.dll", triton_error="ImportError"))
    assert [command for finding in diagnose(snapshot) for command in finding.commands] == [STABLE]


def test_a_compiler_is_asked_for_in_the_name_of_what_needs_it():
    (finding,) = diagnose(radeon(packages=SAGE, windows_tools={"msvc": None}))
    assert (finding.severity, finding.title.endswith("(only for sageattention)")) == ("warning", True)


def test_errors_come_before_notes():
    snapshot = radeon(
        trials={"distributed": False, "flash_extension_error": "x"}, flash=EXTENSION, environment={"HIP_PATH": "C:"}
    )
    assert [finding.severity for finding in diagnose(snapshot)] == ["error", "warning", "note"]


def test_every_fault_has_its_own_id_and_a_remedy_that_can_be_written_for_any_machine():
    ids = {fault.id for fault in FAULTS}
    assert len(ids) == len(FAULTS)
    assert {other for fault in FAULTS for other in fault.gives_way_to} <= ids
    for snapshot in (
        RADEON_WINDOWS,
        RADEON_LINUX,
        GEFORCE_DESKTOP,
        linux(torch=None, trials=None, adapters=(), sdks=()),
    ):
        for fault in FAULTS:
            for command in fault.found(snapshot).commands:
                assert "None" not in command
                assert snapshot.shell.user not in command
