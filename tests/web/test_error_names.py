"""The page knows the errors that are written for users by their Python names, which a move changes."""

import re

from sandbox.locations import ROOT


def test_the_page_shows_the_message_of_each_of_our_errors_and_of_no_other_packs():
    [pattern] = re.findall(r"OUR_ERRORS = /(.*)/;", (ROOT / "web" / "extension.js").read_text(encoding="utf-8"))
    bases = {
        ".".join(["custom_nodes/pack", *path.relative_to(ROOT).with_suffix("").parts, name]): base
        for folder in ("system", "kernels", "attention_backends", "integrations", "tools", "nodes")
        for path in (ROOT / folder).rglob("*.py")
        for name, base in re.findall(r"^class (\w+)\((\w+)\):", path.read_text(encoding="utf-8"), re.MULTILINE)
    }
    ours = {"custom_nodes/pack.system.errors.UserError"}
    while more := {name for name, base in bases.items() if any(one.endswith(f".{base}") for one in ours)} - ours:
        ours |= more
    assert {name for name in [*bases, "custom_nodes/other.errors.UserError"] if re.search(pattern, name)} == ours
