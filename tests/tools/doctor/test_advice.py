"""Advice fits the card in the log, and commands fit the ROCm that is installed."""

import itertools
import re
from dataclasses import replace

import pytest

from attention_pack.system.gpu import named
from attention_pack.tools.doctor import remedies
from attention_pack.tools.doctor.faults import FAULTS, building, radeon, unexplained, zluda
from attention_pack.tools.doctor.log_header import NO_HEADER
from attention_pack.tools.doctor.log_suspects import COMFYUI, NODE_PACK, OURS, PACKAGE, UNNAMED, Suspect
from attention_pack.tools.doctor.rocm_lines import AMD_PAGE
from support.machines import GEFORCE_DESKTOP, RADEON_LINUX, RADEON_WINDOWS, changed

SUSPECTS = [Suspect(kind, "x") for kind in (PACKAGE, NODE_PACK, COMFYUI, OURS, UNNAMED)]
SUSPECTS += [Suspect(PACKAGE, name) for name in ("sageattention", "flash_attn", "xformers", "comfy_kitchen")]
IN_LOGS = [*(fault for fault in FAULTS if fault.signs), *(unexplained.fault_for(each, True) for each in SUSPECTS)]
# Their signs are lines that only ROCm or ZLUDA prints, or are about having the other maker's torch.
NOT_ON_A_GEFORCE = {
    *(fault.id for fault in FAULTS for topic in (radeon, zluda) if fault in vars(topic).values()),
    *("flash-no-aiter", "triton-too-new", "torch-wrong-vendor", "gpu-no-access", "build-no-devel", "build-sccache"),
    *("build-no-arch", "build-unsupported-arch", "build-embedded-path"),
} - {"distributed-missing", "triton-stray-target"}
TEN = "https://stable.repo.amd.com/rocm/whl-next/"


def advice(log, machine):
    snapshot = replace(machine, trials=None, log=NO_HEADER.updated(log, len(log)))
    findings = [fault.found(snapshot) for fault in IN_LOGS]
    return [(found.id, " ".join([found.cause, found.fix, *found.commands])) for found in findings]


@pytest.mark.parametrize("machine", [RADEON_WINDOWS, GEFORCE_DESKTOP])
@pytest.mark.parametrize(
    ("log", "backend"),
    [
        ("Device: cuda:0 NVIDIA GeForce RTX 2060 : native", "auto"),
        ("Device: cuda:0 NVIDIA GeForce GTX 1660 Ti : native", "auto"),
        ("- **Name:** cuda:0 Quadro RTX 5000 : native", "auto"),
        ("Device: cuda:0 Tesla T4 : native", "auto"),
        ("It fails on my RTX 2080 Ti.", "auto"),
        ("ValueError: Unsupported CUDA architecture: sm75", "auto"),
        ("Device: cuda:0 AMD Radeon RX 5700 XT [ZLUDA] : native", "auto"),
        ("Device: cuda:0 AMD Radeon RX 6800 : native", "auto_quantized"),
        ("pytorch version: 2.10.0+cu130", "auto_quantized"),
        ("Device: cuda:0 NVIDIA GeForce RTX 4090 : native", "sage_triton_int8"),
        ("AMD arch: gfx1151\nDevice: cuda:0 Radeon 8060S Graphics : native", "sage_triton"),
    ],
)
def test_only_a_backend_that_runs_on_the_logs_card_is_advised(log, backend, machine):
    said = advice(log, machine)
    assert f"choose {backend} in the selector" in dict(said)["sage-missing"]
    assert backend.startswith("sage_triton") or [fault for fault, text in said if "sage_triton" in text] == []
    assert backend != "auto" or [fault for fault, text in said if "fa2_triton" in text and "build" not in fault] == []


@pytest.mark.parametrize("machine", [RADEON_WINDOWS, GEFORCE_DESKTOP])
def test_a_geforces_owner_hears_nothing_of_radeons(machine):
    said = advice("Device: cuda:0 NVIDIA GeForce RTX 4090 : native", machine)
    about_radeons = {fault for fault, text in said if re.search("Radeon|Ryzen|ROCm|RX |32×16|build-ck", text)}
    assert about_radeons - NOT_ON_A_GEFORCE == set()


def test_a_log_that_names_no_card_is_taken_for_this_machines():
    assert ["32×16" in dict(advice("", each))["driver-crash"] for each in (RADEON_WINDOWS, GEFORCE_DESKTOP)] == [
        True,
        False,
    ]


def on_rocm(version, machine=RADEON_WINDOWS, **changes):
    return changed(machine, torch={"version": f"2.13.0+rocm{version}"}, **changes)


@pytest.mark.parametrize(
    ("version", "family", "source"),
    [
        ("10.0.0", None, f"--index-url {TEN}"),
        ("10.2.0", "gfx110x-all", f"--index-url {TEN}"),  # left over from before an update
        ("10.1.0a20260910", None, "--index-url https://nightly.repo.amd.com/rocm/whl-next/"),
        ("10.1.0a20260822", None, "--index-url https://rocm.nightlies.amd.com/whl-multi-arch/"),
        ("7.14.0", None, "--index-url https://repo.amd.com/rocm/whl-multi-arch/"),
        ("7.12.0", "gfx110x-all", "--index-url https://repo.amd.com/rocm/whl/gfx110X-all/"),
        ("7.2.1", "custom", "--find-links https://repo.radeon.com/rocm/windows/rocm-rel-7.2.1/"),
    ],
)
def test_the_sdk_comes_from_where_its_line_is_published(version, family, source):
    found = building.NO_DEVEL.found(on_rocm(version, packages={f"rocm-sdk-libraries-{family}": family and version}))
    assert found.commands[0].endswith(f'install {source} "rocm[libraries,devel]=={version}"')
    assert AMD_PAGE not in found.fix


@pytest.mark.parametrize("version", ["11.0.0", "10.3.0rc1", "7.15.0", "7.1.1"])
def test_an_unknown_line_gets_amds_page_and_no_guess(version):
    for fault in (building.NO_DEVEL, radeon.NO_SDK):
        found = fault.found(on_rocm(version))
        assert (found.commands, AMD_PAGE in found.fix) == ((), True)
    assert bool(remedies.install_torch(on_rocm(version))) == (version == "7.1.1")


def test_comfyuis_torch_for_windows_comes_again_as_it_is():
    snapshot = on_rocm("10.0.0", packages={"torchvision": "0.28.0+rocm10.0.0", "torchaudio": "2.11.0.2+rocm10.0.0"})
    (command,) = remedies.install_torch(snapshot)
    torchvision = '"torchvision[device-gfx1201]==0.28.0+rocm10.0.0"'
    assert command.endswith(
        f'--force-reinstall --index-url {TEN} "torch[device-gfx1201]==2.13.0+rocm10.0.0" {torchvision} '
        '"torchaudio==2.11.0.2+rocm10.0.0"'
    )
    assert remedies.match_torchvision(snapshot)[0].endswith(f'{TEN} "torch==2.13.0+rocm10.0.0" {torchvision}')


def test_on_linux_the_triton_is_the_one_that_torch_itself_names():
    snapshot = on_rocm("10.0.0", RADEON_LINUX, torchs_triton="triton==3.8.0+git4cff872c.rocm10.0.0")
    assert remedies.install_triton(snapshot)[0].endswith(f"{TEN} triton==3.8.0+git4cff872c.rocm10.0.0")


def test_an_rx_6000_is_given_the_stable_build_for_other_packages_too():
    (command,) = remedies.install_triton(on_rocm("10.0.0", trials={"gpus": (named("gfx1030"),)}))
    assert command.endswith('"triton-windows==3.6.0.post25"')


@pytest.mark.parametrize("machine", [RADEON_WINDOWS, RADEON_LINUX, GEFORCE_DESKTOP])
def test_no_triton_is_unbounded_and_nothing_goes_before_its_replacement_is_here(machine):
    builds = ["", "+cu130", "+rocm7.2", "+rocm7.14.0", "+rocm10.0.0", "+rocm11.0.0"]
    for torch, build, stray in itertools.product(["2.7.0", "2.13.0", "2.15.0", "3.0.0"], builds, [None, "3.4.0"]):
        snapshot = changed(machine, torch={"version": torch + build}, packages={"pytorch-triton": stray})
        for commands in [remedies.install_torch(snapshot), *(fault.found(snapshot).commands for fault in FAULTS)]:
            verbs = re.findall(r"-m pip (\w+)", "\n".join(commands))
            assert "install" not in verbs or verbs[0] == "install", commands
            for command in commands:
                assert not re.search(r"pip install.* ['\"]?triton[\w-]*(>=[\d.]+)?['\"]?$", command)
