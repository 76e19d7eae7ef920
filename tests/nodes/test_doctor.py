def test_the_node_reports_from_a_real_comfyui_and_is_never_cached(comfy_server):
    prompt = {"1": {"class_type": "AttentionPackDoctor", "inputs": {"shell": "powershell", "time_limit": 900}}}
    (report,) = comfy_server.run(prompt).outputs["1"]["attention_pack_doctor"]
    assert report["facts"]["Shell"] == "powershell"
    assert {"fa2_triton", "sdpa"} <= {row["name"] for row in report["backends"] if row["status"] == "works"}
    assert report["text"] in comfy_server.log()

    comfy_server.run(prompt)
    assert comfy_server.log().count(report["text"]) == 2
