"""Detection, on device properties as torch reports them for cards that are not here."""

import os
from types import SimpleNamespace

import pytest
import torch

from attention_pack.system import gpu
from attention_pack.system.errors import UserError


def radeon(arch, name="AMD Radeon Graphics", bus=3, **more):
    address = {"pci_domain_id": 0, "pci_bus_id": bus, "pci_device_id": 0}
    return SimpleNamespace(name=name, gcnArchName=arch, major=11, minor=0, multi_processor_count=48, **address, **more)


def geforce(major, minor, name="NVIDIA GeForce", **more):
    # A CUDA build of torch repeats the name in gcnArchName.
    return SimpleNamespace(name=name, gcnArchName=name, major=major, minor=minor, multi_processor_count=128, **more)


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch, tmp_path):
    for variable in [name for name in os.environ if name.startswith(("HSA_OVERRIDE", "TRITON_OVERRIDE"))]:
        monkeypatch.delenv(variable)
    monkeypatch.setattr(gpu, "KFD_NODES", tmp_path)
    gpu._detect_index.cache_clear()
    yield
    gpu._detect_index.cache_clear()


@pytest.mark.parametrize(
    ("family", "arches"),
    [
        ("rdna2", "gfx1030 gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 gfx1036"),
        ("rdna3", "gfx1100 gfx1101 gfx1102 gfx1103"),
        ("rdna3_5", "gfx1150 gfx1151 gfx1152 gfx1153 gfx1170 gfx1171"),
        ("rdna4", "gfx1200 gfx1201"),
        ("cdna", "gfx90a:sramecc+:xnack- gfx942:sramecc+:xnack- gfx950"),
        ("unknown", "gfx906:sramecc-:xnack- gfx90c:xnack- gfx1010:xnack- gfx1250 gfx1300"),
    ],
)
def test_amd_families(family, arches):
    for arch in arches.split():
        found = gpu.from_properties(radeon(arch), hip=True)
        assert (found.vendor, found.arch, found.family) == ("amd", arch.partition(":")[0], family)


@pytest.mark.parametrize(
    ("major", "minor", "family", "shared_kib"),
    [
        (6, 1, "turing", 48),
        (7, 5, "turing", 64),
        (8, 0, "ampere", 163),
        (8, 6, "ampere", 99),
        (8, 9, "ada", 99),
        (9, 0, "hopper", 227),
        (10, 0, "blackwell", 227),
        (12, 0, "rtx50", 99),
        (13, 0, "unknown", 48),
    ],
)
def test_nvidia_families(major, minor, family, shared_kib):
    found = gpu.from_properties(geforce(major, minor), hip=False)
    assert (found.vendor, found.arch, found.family) == ("nvidia", f"sm{major}{minor}", family)
    assert found.shared_memory == shared_kib * 1024


def test_the_drivers_own_limit_wins():
    assert gpu.from_properties(geforce(13, 0, shared_memory_per_block_optin=300_000), False).shared_memory == 300_000


def test_a_target_that_cannot_be_read_gets_the_cautious_config():
    found = gpu.from_properties(radeon("gfx11-generic"), hip=True)
    assert (found.vendor, found.family) == ("amd", "unknown")


@pytest.mark.parametrize(
    ("silicon", "reported", "real_arch", "family"),
    [
        (100301, "gfx1030", "gfx1031", "rdna2"),  # an RX 6700 XT passed off as an RX 6800
        (110501, "gfx1100", "gfx1151", "rdna3"),
        (110700, "gfx1100", "gfx1170", "unknown"),
        (100100, "gfx1030", "gfx1010", "unknown"),  # An RX 5700 has no dot instructions, whatever it is called.
        (90012, "gfx1030", "gfx90c", "unknown"),
        (100300, "gfx1030", "", "rdna2"),
    ],
)
def test_hsa_override(monkeypatch, tmp_path, silicon, reported, real_arch, family):
    for node, (version, bus) in enumerate([(0, 0), (100306, 18), (silicon, 3)]):  # the CPU, an iGPU and the card
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(
            f"gfx_target_version {version}\nlocation_id {bus << 8}\ndomain 0\n"
        )
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "10.3.0")
    found = gpu.from_properties(radeon(reported), hip=True)
    assert (found.arch, found.real_arch, found.family) == (reported, real_arch, family)


def test_an_hsa_override_that_the_runtime_ignores_changes_nothing(monkeypatch):
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "10.3.0")
    assert gpu.from_properties(radeon("gfx1201"), hip=True).family == "rdna4"


@pytest.mark.parametrize(
    ("product", "family"),
    [
        ("RX 6700 XT", "rdna2"),
        ("RX 7900 XTX", "rdna3"),
        ("PRO W7900", "rdna3"),
        ("780M Graphics", "rdna3"),
        ("8060S Graphics", "rdna3_5"),
        ("RX 9070 XT", "rdna4"),
        ("RX 5700 XT", "unknown"),
        ("Graphics", "unknown"),
    ],
)
def test_zluda_is_a_radeon_whatever_capability_it_claims(product, family):
    found = gpu.from_properties(geforce(8, 8, f"AMD Radeon {product} [ZLUDA]"), hip=False)
    assert (found.vendor, found.family, found.zluda, found.shared_memory) == ("amd", family, True, 65536)


def test_zluda_with_the_target_that_triton_was_given(monkeypatch):
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "gfx1103")
    found = gpu.from_properties(geforce(8, 8, "AMD Radeon(TM) Graphics [ZLUDA]"), hip=False)
    assert (found.arch, found.family) == ("gfx1103", "rdna3")


@pytest.mark.parametrize(
    ("product", "arch"),
    [
        ("AMD Radeon RX 9070 XT", "gfx1201"),
        ("Device: cuda:0 AMD Radeon RX 9060 XT [ZLUDA] : native", "gfx1200"),
        ("AMD Radeon AI PRO R9700", "gfx1201"),
        ("rx7900xtx", "gfx1100"),
        ("AMD Radeon RX 7800 XT", "gfx1101"),
        ("AMD Radeon RX 7700S", "gfx1102"),
        ("AMD Radeon(TM) 780M", "gfx1103"),
        ("AMD Radeon 880M Graphics", "gfx1150"),
        ("AMD Radeon RX 6800", "gfx1030"),
        ("AMD Radeon RX 6800M", "gfx1031"),
        ("AMD Radeon RX 6800S", "gfx1032"),
        ("AMD Radeon RX 580", None),
        ("NVIDIA GeForce GTX 860M", None),
    ],
)
def test_the_target_of_a_product(product, arch):
    assert gpu.arch_of_product(product) == arch


@pytest.mark.parametrize("properties", [radeon("gfx1201"), geforce(8, 8, "AMD Radeon RX 9070 XT [ZLUDA]")])
def test_a_wrong_override_is_named_and_not_obeyed(monkeypatch, properties):
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "gfx1200")
    found = gpu.from_properties(properties, hip="ZLUDA" not in properties.name)
    assert found.arch == "gfx1201"
    assert gpu.override_fault(found, "gfx1200").endswith("Set it to gfx1201")
    assert gpu.override_fault(found, "GFX1201 ") is gpu.override_fault(found, "") is None


def test_cards_that_no_triton_serves():
    assert "gfx1010" in gpu.card_refusal(gpu.from_properties(radeon("gfx1010:xnack-"), hip=True))
    assert "TRITON_OVERRIDE_ARCH" in gpu.card_refusal(gpu.from_properties(geforce(8, 8, "Radeon [ZLUDA]"), hip=False))
    assert gpu.card_refusal(gpu.named("gfx1030")) is gpu.card_refusal(gpu.CPU) is None


def test_each_device_gets_its_own_answer(monkeypatch):
    cards = [radeon("gfx1036", is_integrated=1), radeon("gfx1201", is_integrated=0), radeon("gfx1100")]
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    found = [gpu.detect(torch.device(name)) for name in ("cuda:0", "cuda:1", "cuda:2", "cuda", "cpu")]
    assert [card.arch for card in found] == ["gfx1036", "gfx1201", "gfx1100", "gfx1201", "cpu"]
    assert [card.integrated for card in found[:2]] == [True, False]


@pytest.mark.parametrize(("typed", "arch"), [(" GFX1100 ", "gfx1100"), ("sm_90a", "sm90"), ("gfx90a:xnack-", "gfx90a")])
def test_names_as_people_type_them(typed, arch):
    assert gpu.named(typed).arch == arch


@pytest.mark.parametrize("typed", ["", "1100", "gfx", "gfx110X", "RX 7900", "sm"])
def test_a_name_that_is_no_target(typed):
    with pytest.raises(UserError, match="Name one like gfx1100"):
        gpu.named(typed)


@pytest.mark.parametrize(
    ("arch", "triton", "refused"),
    [
        ("gfx1030", "3.8.0", False),
        ("gfx1036", "3.9.0", True),
        ("gfx1010", "3.10.0+git1", True),
        ("gfx1100", "3.9.0", False),
        ("gfx1170", "3.8.0", True),
        ("gfx1171", "3.9.0", False),
        ("gfx1100", "3.4.0+gitb115cb92", True),
    ],
)
def test_a_triton_that_is_too_old_or_has_dropped_the_card(arch, triton, refused):
    assert ("private-triton" in (gpu.triton_refusal(gpu.named(arch), triton) or "")) == refused


@pytest.mark.gpu
@pytest.mark.skipif("AS_GEFORCE" in os.environ, reason="the GPU is passed off as another")
def test_the_real_gpu_is_what_triton_compiles_for(device):
    from triton.runtime import driver

    found = gpu.detect(device)
    assert found.arch.removeprefix("sm") == str(driver.active.get_current_target().arch)
    assert found.shared_memory == driver.active.utils.get_device_properties(0)["max_shared_mem"]
    assert found.family == "unknown" or found.shared_memory == gpu.named(found.arch).shared_memory
