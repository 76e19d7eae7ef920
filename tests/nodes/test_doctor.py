import traceback

import pytest
import torch

from attention_pack.tools.doctor.logs import sightings

from comfy.ldm.modules import attention


def test_the_node_reports_from_a_real_comfyui_and_is_never_cached(comfy_server):
    prompt = {"1": {"class_type": "AttentionPackDoctor", "inputs": {"shell": "powershell", "time_limit": 900}}}
    (report,) = comfy_server.run(prompt).outputs["1"]["attention_pack_doctor"]
    assert report["facts"]["Shell"] == "powershell"
    assert {"fa2_triton", "sdpa"} <= {row["name"] for row in report["backends"] if row["status"] == "works"}
    assert "AOTRITON" in report["facts"]["Set by ComfyUI"]
    assert "AOTRITON" not in report["facts"].get("Set by you", "")
    assert report["text"] in comfy_server.log()

    comfy_server.run(prompt)
    assert comfy_server.log().count(report["text"]) == 2


def test_an_unknown_error_from_the_real_comfyuis_attention_is_named_as_such():
    query, narrower = torch.zeros(1, 8, 64), torch.zeros(1, 8, 32)
    with pytest.raises(RuntimeError) as raised:
        attention.attention_pytorch(query, narrower[:, :3], narrower, heads=2)
    (seen,) = sightings(["".join(traceback.format_exception(raised.value))])
    assert seen.fault.title == "An error came through ComfyUI's attention (attention_pytorch)"
