"""The manual's links and paths lead somewhere, and the users' pages keep to plain words."""

import re

import pytest

from attention_pack.attention_backends.names import BACKEND_NAMES
from support.plugin import ROOT

USERS_PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("web/docs/*.md"))]
PAGES = [*USERS_PAGES, *sorted(ROOT.glob("docs/development/*.md"))]
SOURCE_PATH = re.compile(r"`((?:attention_backends|cli|docs|kernels|nodes|scripts|system|tests|tools|web)/[\w./-]*)`")
JARGON = re.compile(r"\b(?:ladders?|evaluations?|in the field|nats|anchor|stretch|teams|Sol|Spark|(?<!MiniMax )H3)\b")


def name(page):
    return page.relative_to(ROOT).as_posix()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_and_paths_exist(page):
    text = page.read_text(encoding="utf-8")
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", text)
    assert [link for link in links if not leads_somewhere(page, link)] == []
    assert [path for path in SOURCE_PATH.findall(text) if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", USERS_PAGES, ids=name)
def test_users_pages_avoid_the_codes_own_words(page):
    assert JARGON.findall(page.read_text(encoding="utf-8")) == []


def test_the_manual_lists_every_backend():
    text = (ROOT / "docs/backends.md").read_text(encoding="utf-8")
    assert [backend for backend in BACKEND_NAMES if f"`{backend}`" not in text] == []
