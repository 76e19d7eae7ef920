"""The general answer: trouble that came through attention is named with its package, and other trouble is not.

The logs have the form of those in public issues of ComfyUI, KJNodes and other packs. Paths and numbers are made up.
"""

import re
import subprocess
import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from attention_pack.tools.doctor.logs import examine_log, sightings
from support.comfy_logs import crash, error_report, failed_run
from support.machines import GEFORCE_DESKTOP, lay_out

NEW = "a message that nobody has met"
SITE, NODES = "Sage Attention build/python/Lib/site-packages/", "Sage Attention build/ComfyUI/custom_nodes/"
MODEL = [
    "execution.py:execute",
    NODES + "any name/nodes/patching/forward_pass/evaluation.py:run",
    "comfy/ldm/wan/model.py:forward",
]
COMFY = "comfy/ldm/modules/attention.py:"
KJ = NODES + "ComfyUI-KJNodes/nodes/model_optimization_nodes.py:attention_override_sage"
ERRORS = [
    ([COMFY + "attention_sage", SITE + "sageattention/core.py:sageattn"], "sageattention", "--use-sage-attention"),
    ([KJ, SITE + "sageattn3/api.py:run", SITE + "triton/jit.py:run"], "sageattn3", "ComfyUI-KJNodes asks for it"),
    (
        [SITE + "flash_attn/interface.py:f", SITE + "aiter/ops/flash_attn/fwd.py:f"],
        "flash_attn",
        "--use-flash-attention",
    ),
    ([SITE + "xformers/ops/fmha/common.py:validate_inputs"], "xformers", "--disable-xformers"),
    ([SITE + "comfy_kitchen/sage_attention.py:int8_attention"], "comfy_kitchen", "--use-ck-attention"),
    ([SITE + "spas_sage_attn/core.py:run"], "spas_sage_attn", "choose sdpa"),
    ([COMFY + "attention_flash"], "flash_attn", "--use-flash-attention"),
    ([COMFY + "wrapper", COMFY + "attention_pytorch"], "ComfyUI's attention (attention_pytorch)", "choose auto"),
    ([COMFY + "wrapper", KJ, COMFY + "attention_pytorch"], "ComfyUI-KJNodes", "bypass its attention node"),
    ([NODES + "WanVideoWrapper/modules/attention.py:flash"], "WanVideoWrapper", "choose sdpa"),
    ([NODES + "any name/attention_backends/dispatch.py:attend"], "Attention Pack", "Choose sdpa"),
]
ELSEWHERE = [
    [COMFY + "forward", SITE + "torch/nn/modules/linear.py:forward"],
    [SITE + "comfy_kitchen/tensor/fp8.py:quantize"],
    [NODES + "usage-message/nodes.py:run"],
    [NODES + "comfyui-attention-pack/nodes/capture.py:execute"],
]


@pytest.fixture
def examine(tmp_path):
    def findings(log):
        (tmp_path / "log").write_text(log, encoding="utf-8")
        return examine_log(tmp_path / "log", GEFORCE_DESKTOP)

    return findings


@pytest.mark.parametrize("logged", [failed_run, error_report, lambda _, *calls: crash(*calls)])
@pytest.mark.parametrize(("calls", "name", "way_round"), ERRORS, ids=[row[1] for row in ERRORS])
def test_an_unknown_error_is_named_with_whose_attention_it_came_through(examine, logged, calls, name, way_round):
    (finding,) = examine(logged(NEW, *MODEL, *calls))
    if "access violation" in finding.evidence and re.search("/(sageattention|flash_attn|triton)/", str(calls)):
        assert finding.id == "driver-crash"  # a closer cause
    else:
        assert (finding.id, finding.title.endswith(name), way_round in finding.fix) == ("attention-error", True, True)


@pytest.mark.parametrize("calls", ELSEWHERE)
def test_an_error_elsewhere_is_not_laid_at_attentions_door(examine, calls):
    assert examine(failed_run(NEW, *MODEL, *calls)) == []


@pytest.mark.parametrize(
    ("line", "times", "title"),
    [
        ("Flash Attention failed, using default SDPA: schema_.has_value() INTERNAL ASSERT FAILED", 1, "flash_attn"),
        ("Flash Attention failed, using default SDPA: ", 1, "flash_attn"),
        ("Flash Attention failed, using default SDPA", 1, "flash_attn"),
        (
            "Error running sage attention: Unsupported head_dim: 160, using pytorch attention instead.",
            1,
            "sageattention",
        ),
        ("Error running SageAttention3: x, falling back to pytorch attention.", 1, "sageattn3"),
        ("[WARNING] [H3] SPARSE ATTENTION FELL BACK in block {}", 3, "attention"),
        (r"C:\ai\custom_nodes\Radial\attn.py:{}: UserWarning: no kernel", 3, "the attention of Radial"),
        (r"C:\ai\comfy\ldm\modules\attention.py:{}: UserWarning: slow", 3, "ComfyUI's attention"),
        ("TypeError: KJ.<locals>.attention_sage() got an unexpected keyword argument 'x'", 1, "sageattention"),
    ],
)
def test_a_line_with_no_stack_counts_by_its_words(examine, line, times, title):
    lines = [f"2026-08-04T08:56:1{count}.037637 - {line.format(count)}\n" for count in range(times)]
    (finding,) = examine("".join(lines))
    assert finding.title.endswith(f" {title}")
    assert examine("".join(lines[1:])) == []
    assert len(sightings(lines)) == 1  # however the blocks fall


BAR = "  5%|▌         | 1/20 [00:01<00:19,  1.00s/it]"


@given(st.sampled_from(["", "    ", "> ", BAR, f"\r{BAR}2026-08-04T08:56:11.037637 - [WARNING] "]), st.text())
@example("", "kernel.py:12:3: error: no such operation [x]")
@example("", "RuntimeError: use xformers")
def test_comfyuis_warning_about_flash_attention_is_found_whatever_surrounds_it(before, after):
    seen = sightings([f"{before}Flash Attention failed, using default SDPA: {after}\n"])
    assert any(each.fault.title == "A warning about flash_attn" or each.fault.shows_in(after) for each in seen)


@pytest.mark.parametrize("before", [BAR, "> "])
def test_a_message_counts_after_a_progress_bar_and_in_a_quotation(examine, before):
    assert [each.id for each in examine(f"{before}Sparse attention failed\n" * 3)] == ["attention-warning"]
    assert [each.id for each in examine(f"{before}KeyError: sageattn\n")] == ["attention-error"]


@pytest.mark.parametrize(
    "line",
    [
        "Using sage attention",
        "[WARNING] lora key not loaded: diffusion_model.layers.3.attention.to_q.lora_A.weight",
        "ERROR lora lora_unet_down_blocks_0_attentions_1_attn2_to_k shape '[320, 768]' is invalid",
        r"FileNotFoundError: no such file: 'C:\SageAttention\attention.safetensors'",
        "[WARNING] The attention mask is not set and cannot be inferred from input",
        "[WARNING] Attention Pack: sageattention failed, and sdpa served instead",
        "WARNING: Comfy Kitchen's attention is not available [kitchen-no-attention]",
        "/site-packages/xformers/ops/flash.py:211: FutureWarning: `impl_abstract` was renamed",
        '    logging.warning(f"Flash Attention failed, using default SDPA: {e}")',
        "flash_common.hpp:3:1: warning: unused variable in namespace flash_attn",
    ],
)
def test_what_only_mentions_attention_is_no_finding(examine, line):
    assert examine(f"{line}\n" * 5) == []


def test_a_closer_cause_wins_only_for_its_own_error(examine):
    sage = [*MODEL, SITE + "sageattention/core.py:sageattn"]
    known = "at 3:0:\n" + "source\n" * 20 + "out of resource: shared memory"
    assert [each.id for each in examine(failed_run(known, *sage))] == ["shared-memory"]
    caught = "Flash Attention failed, using default SDPA: FlashAttention only supports Ampere GPUs or newer.\n"
    assert [each.id for each in examine(caught * 4)] == ["flash-other-gpu"]
    unknown = f"Flash Attention failed, using default SDPA: {NEW}\n"
    assert [each.id for each in examine(unknown + caught.partition(": ")[2])] == ["flash-other-gpu"]
    next_error = "ModuleNotFoundError: No module named 'sageattention'"
    assert [each.id for each in examine(unknown + next_error)] == ["sage-missing", "attention-warning"]
    log = caught + failed_run(known, *sage) + failed_run(NEW, *sage) + failed_run(NEW, *MODEL, KJ)
    assert [each.id for each in examine(log)] == ["flash-other-gpu", "shared-memory", *["attention-error"] * 2]


def test_a_traceback_as_this_python_really_prints_it(examine, tmp_path):
    source = "def f():\n    try:\n        {}[1]\n    except KeyError as error:\n        raise OSError from error\nf()"
    site = lay_out(tmp_path / "site-packages", {"sageattention/__init__.py": source})
    done = subprocess.run([sys.executable, "-c", "import sageattention"], cwd=site, capture_output=True, text=True)
    assert [each.title for each in examine(done.stderr)] == ["An error came through sageattention"]


def test_a_log_with_no_header_is_quoted_alone(examine):
    line = "Triton test failed: TRITON_OVERRIDE_ARCH must have the form"
    assert [each.evidence for each in examine(line)] == [f"line 1: {line}"]
