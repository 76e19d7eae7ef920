from playwright.sync_api import expect

from support.prompts import whole_prompt

ID = "AttentionPack.AlwaysOn"


def open_prompt(frontend, prompt):
    """The frontend wants numbers for ids."""
    ids = {name: str(number) for number, name in enumerate(prompt, 1)}
    for node in prompt.values():
        node["inputs"] = {
            name: [ids[value[0]], value[1]] if isinstance(value, list) else value
            for name, value in node["inputs"].items()
        }
    numbered = {ids[name]: node for name, node in prompt.items()}
    frontend.page.evaluate("async prompt => { await app.loadApiJson(prompt, 'whole') }", numbered)
    frontend.wait_for_workflow("whole")


def test_the_panel_turns_it_on_for_a_workflow_with_no_node_of_ours_and_shows_what_ran(frontend, server):
    open_prompt(frontend, whole_prompt())
    frontend.set_inputs("KSampler", control_after_generate="fixed")
    controls = frontend.open_panel().locator(".ap-always-on")
    controls.get_by_role("button", name="Turn on with auto").click()
    expect(controls).to_contain_text("On for every workflow")
    assert server.get("/attention_pack/always_on")["backend"] == "auto"

    controls.get_by_role("combobox").select_option("sdpa_math")
    frontend.page.wait_for_function("async id => await app.api.getSetting(id) === 'sdpa_math'", arg=ID, polling=250)
    frontend.run()
    parts = ["Text encodersdpa_math2 calls", "Modelsdpa_math8 calls", "VAEsdpa_math1 call"]
    expect(controls.locator(".ap-part")).to_have_text(parts)
    assert "AttentionPack" not in str(frontend.workflow()) + str(frontend.prompt())

    frontend.command("Comfy.ShowSettingsDialog")
    dialog = frontend.page.get_by_role("dialog")
    dialog.get_by_text("Attention Pack", exact=True).first.click()
    dialog.get_by_role("combobox").filter(has_text="sdpa_math").click()
    frontend.page.get_by_role("option", name="off", exact=True).last.click()
    expect(controls).to_contain_text("Turn on with auto")
    assert server.get("/attention_pack/always_on")["backend"] is None


def test_the_selectors_of_a_vae_and_a_text_encoder_show_their_calls(frontend):
    prompt = whole_prompt()
    for name, kind, slot, user in (("clip", "TextEncoder", 0, "text"), ("vae", "VAE", 1, "decode")):
        inputs = {name: ["encoders", slot], "backend": "sdpa_math"}
        prompt[name] = {"class_type": f"AttentionPack{kind}Selector", "inputs": inputs}
        prompt[user]["inputs"][name] = [name, 0]
    open_prompt(frontend, prompt)
    frontend.command("Comfy.Canvas.FitView")
    frontend.run()
    for counts in ("sdpa_math2 calls", "sdpa_math1 call"):
        expect(frontend.page.locator(".ap-last-run", has_text=counts)).to_have_count(1)
