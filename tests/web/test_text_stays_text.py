import re

from playwright.sync_api import expect

from sandbox.locations import ROOT

MARKUP = "<b class='injected'>bold</b>"
KEYWORDS = {"kind", "status", "severity", "source", "created", "lowest_precision"}


def marked_up(data):
    """With markup in place of every free text."""
    if isinstance(data, dict):
        return {key: value if key in KEYWORDS else marked_up(value) for key, value in data.items()}
    if isinstance(data, list):
        return [marked_up(each) for each in data]
    return MARKUP if isinstance(data, str) else data


def test_markup_from_the_server_or_a_shared_workflow_is_shown_as_text(frontend, saved_workflow):
    frontend.alter_status(
        lambda status: status.update(marked_up(status | {"set_aside": [{"backend": "", "message": ""}]}))
    )
    properties = saved_workflow["nodes"][0]["properties"]
    properties["attention_pack_benchmark"] = marked_up(properties["attention_pack_benchmark"])
    frontend.open_workflow(saved_workflow)
    selector, doctor = frontend.add_node("AttentionPackSelector", (0, 350)), frontend.add_node("AttentionPackDoctor")
    finding = dict.fromkeys(("title", "evidence", "cause", "fix"), "") | {"severity": "error", "commands": [""]}
    report = {
        "facts": {MARKUP: ""},
        "findings": [finding],
        "backends": [{"name": "", "status": "failed", "detail": ""}],
    }

    frontend.plant_result(doctor, marked_up(report))
    frontend.plant_result(selector, {"calls": {MARKUP: 1}, "notes": [MARKUP]})
    frontend.plant_event("attention_pack.guard", message=MARKUP)

    expect(frontend.cards.filter(has_text=MARKUP)).to_have_count(3)
    for place in (frontend.page.locator(".ap-last-run"), frontend.toasts, frontend.open_panel()):
        expect(place).to_contain_text(MARKUP)
    assert frontend.page.locator(".injected").count() == 0
    expect(frontend.cards.get_by_role("link")).to_have_count(0)


def test_no_script_parses_a_string_as_markup():
    scripts = list((ROOT / "web").glob("*.js"))
    sinks = re.compile(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write|DOMParser|srcdoc")
    assert scripts
    assert [script.name for script in scripts if sinks.search(script.read_text(encoding="utf-8"))] == []
