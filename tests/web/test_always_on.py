from playwright.sync_api import expect

from sandbox.prompts import whole_prompt

ID = "AttentionPack.AlwaysOn"
MENU = "Backend for every workflow"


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
    parts = ["Text encodersdpa_math2 calls", "Modelsdpa_math8 callsAttention took", "VAEsdpa_math1 call"]
    expect(controls.locator(".ap-part")).to_contain_text(parts)
    assert "AttentionPack" not in str(frontend.workflow()) + str(frontend.prompt())

    frontend.command("Comfy.ShowSettingsDialog")
    dialog = frontend.page.get_by_role("dialog")
    dialog.get_by_text("Attention Pack", exact=True).first.click()
    expect(dialog.get_by_label(MENU, exact=True)).to_have_value("sdpa_math")
    dialog.get_by_label(MENU, exact=True).select_option("off")
    expect(controls).to_contain_text("Turn on with auto")
    assert server.get("/attention_pack/always_on")["backend"] is None
    frontend.page.keyboard.press("Escape")
    frontend.run()
    expect(controls).not_to_contain_text("Last run")


def test_a_choice_is_stored_whatever_the_page_believed_and_after_a_failed_try(frontend, server):
    server.post(f"/settings/{ID}", "sdpa")  # as from another tab
    menu = frontend.open_panel().get_by_label(MENU)
    expect(menu).to_have_value("sdpa")
    frontend.page.route(f"**/settings/{ID}", lambda route: route.fulfill(status=500), times=1)
    menu.select_option("off")
    expect(frontend.toasts).to_contain_text("Could not save")
    expect(menu).to_have_value("sdpa")
    frontend.console[:] = [each for each in frontend.console if ID not in each[1]]
    menu.select_option("off")
    expect(frontend.page.locator(".ap-always-on")).to_contain_text("Turn on with auto")
    assert server.get("/attention_pack/always_on")["backend"] is None


def test_it_gives_no_all_clear_to_int8_users_or_on_a_backend_that_is_set_aside_and_shows_a_lock(frontend, server):
    def answer(route):
        route.fulfill(json=route.fetch().json() | changes)

    changes = {"quantized_by": "attention_sage"}
    frontend.page.route("**/attention_pack/always_on", answer)
    frontend.alter_status(lambda status: status.update(set_aside=[{"backend": "sdpa", "message": "It gave NaN."}]))
    controls = frontend.open_panel().locator(".ap-always-on")
    controls.get_by_role("button", name="Turn on with auto_quantized").click()
    expect(controls).to_contain_text("On for every workflow")
    for backend, words in (("auto", "may be slower than off"), ("sdpa", "sdpa was set asideIt gave NaN.")):
        controls.get_by_label(MENU).select_option(backend)
        expect(controls).to_contain_text(words)

    changes = {"backend": "auto", "locked": "A variable sets it."}
    frontend.command("Comfy.ShowSettingsDialog")
    dialog = frontend.page.get_by_role("dialog")
    dialog.get_by_text("Attention Pack", exact=True).first.click()
    expect(dialog).to_contain_text("A variable sets it.")
    expect(dialog.get_by_label(MENU, exact=True)).to_be_disabled()
    expect(dialog.get_by_label(MENU, exact=True)).to_have_value("auto")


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
    offered = frontend.on_node("AttentionPackVAESelector", "return node.widgets[0].options.values.length")
    expect(frontend.cards.filter(has_text=f"of {offered} backends")).to_have_count(2)

    frontend.connect("TinyEncoders", 1, "VAEDecode", "vae")
    frontend.end_edit()
    expect(frontend.page.locator(".ap-last-run")).to_have_count(1)
