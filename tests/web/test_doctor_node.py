from playwright.sync_api import expect

DOCTOR = "AttentionPackDoctor"
COMMAND = '"C:\\Program Files\\python.exe" -m pip install "triton-windows<3.7"'


def pasted(frontend):
    frontend.page.evaluate("() => document.body.prepend(Object.assign(document.createElement('textarea'), {id: 'p'}))")
    frontend.page.locator("#p").first.press("ControlOrMeta+v")
    return frontend.page.locator("#p").first.input_value()


def test_the_report_of_a_real_run_is_shown_and_copied(frontend):
    node = frontend.add_node(DOCTOR)
    [report] = frontend.run()[str(node)]["attention_pack_doctor"]
    assert report["facts"]
    assert report["backends"]
    for text in (*report["facts"].values(), *(finding["title"] for finding in report["findings"])):
        expect(frontend.cards).to_contain_text(text)
    working = sum(backend["status"] == "works" for backend in report["backends"])
    expect(frontend.cards).to_contain_text(f"{working} of {len(report['backends'])} backends passed a real call")

    frontend.cards.get_by_role("button", name="Copy report").click()
    expect(frontend.cards).to_contain_text("Copied")
    assert pasted(frontend) == report["text"]
    assert "findings" not in str(frontend.workflow())


def test_a_command_is_copied_exactly_even_where_the_page_has_no_clipboard_api(frontend):
    frontend.page.evaluate("() => { delete Navigator.prototype.clipboard }")  # as over plain HTTP from another machine
    node = frontend.add_node(DOCTOR)
    fault = {"severity": "error", "title": "No Triton", "cause": "Why.", "fix": "Install it.", "commands": [COMMAND]}
    findings = [fault, *[fault | {"severity": "warning", "commands": []}] * 2]
    report = {"facts": {}, "findings": findings, "backends": [], "text": ""}
    frontend.plant_result(node, report)

    expect(frontend.cards).to_contain_text("1 fault, 2 warnings")
    frontend.cards.get_by_role("button", name="Copy", exact=True).click()
    expect(frontend.cards).to_contain_text("Copied")
    assert pasted(frontend) == COMMAND
