"""The manual's code runs, and its look-up tables are complete."""

import inspect
import re

import pytest
from catalog import NAMES, make, parameters
from support import ROOT, python

import clipx

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.programs
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda p: p.name)
def test_code_runs_and_prints_what_it_says(page, tmp_path):
    code = code_of(page)
    printed = python("-c", code, cwd=tmp_path, JAX_PLATFORMS="cpu").stdout.splitlines()
    claimed = re.findall(r"print\(.*\)  # (.*)", code)
    assert claimed and set(claimed) <= set(printed), printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_api_page_has_every_export_and_argument():
    text = (ROOT / "docs" / "api.md").read_text()
    shared = {"name", "mask", "stacked", "specs"}
    for name in set(clipx.__all__) - {"plot", "NonFiniteGradientError", "Summary"}:
        signature = re.search(rf"`{name}\((.*?)\)`", text)
        assert signature, name
        listed = set(re.findall(r"\w+", signature[1]))
        assert set(inspect.signature(getattr(clipx, name)).parameters) - shared <= listed, name


@pytest.mark.parametrize("name", NAMES)
def test_metrics_page_has_every_key(name):
    text, params = (ROOT / "docs" / "metrics.md").read_text(), parameters()
    for key in clipx.metrics(make(name).init(params), params):
        prefix, field, *rest = key.split("/")
        assert (f"`{prefix}/{field}/<" if rest else f"`{prefix}/{field}`") in text, key
