"""What the Comfy Registry gets, and what its reviewers are told of it."""

import re

import pytest

from sandbox.locations import ROOT
from support.installs import left_out_of_registry, project_files

pytestmark = pytest.mark.slow

REVIEW = (ROOT / "docs/development/publishing.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def packaged():
    return set(project_files()) - set(left_out_of_registry(ROOT))


def sources_with(pattern, names):
    sources = (name for name in names if name.endswith(".py"))
    return {name for name in sources if re.search(pattern, (ROOT / name).read_text(encoding="utf-8"), re.MULTILINE)}


def test_it_holds_the_product_and_no_tests_or_scripts(packaged):
    top = {name.partition("/")[0] for name in packaged}
    assert top.isdisjoint({"tests", "scripts", ".ci", ".github"})
    assert top >= {"install.py", "requirements.txt", "pyproject.toml", "LICENSE", "web", "example_workflows", "docs"}


def test_the_review_lists_each_file_that_starts_a_process_or_calls_a_library(packaged):
    listed = tuple(re.findall(r"`(\w+/[\w/.]*)`", REVIEW))
    flagged = sources_with(r"^\s*(import|from) (subprocess|ctypes)\b", packaged)
    assert "system/child.py" in flagged
    assert [name for name in flagged if not name.startswith(listed)] == []


def test_what_the_review_rules_out_is_not_there(packaged):
    connects = r"^\s*(import|from) (socket|urllib\.request|requests|http\.client)\b"
    assert sources_with(rf"(?<![\w.])(eval|exec)\(|shell=True|os\.system\(|{connects}", packaged) == set()
