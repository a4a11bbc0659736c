"""The built site, opened from its folder in Chromium with the network off. Run `make docs` first."""

import inspect
import json
import re
from pathlib import Path

import pytest

import sortinterp as si
from tests.browser import browser  # noqa: F401

ROOT = Path(__file__).resolve().parents[2]
SITE = ROOT / "site"
TUTORIALS = sorted(file.stem for file in (ROOT / "tutorials").glob("*.ipynb"))
FEWEST_VIEWS = {"index": 1, "results": 4} | {f"tutorials/{name}": 2 for name in TUTORIALS}


@pytest.mark.parametrize("name", TUTORIALS)
def test_a_tutorial_is_stored_without_outputs_and_uses_only_the_public_api(name):
    cells = json.loads((ROOT / "tutorials" / f"{name}.ipynb").read_text())["cells"]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] or cell["execution_count"] for cell in code)
    source = "\n".join("".join(cell["source"]) for cell in code)
    assert not re.search(r"(from|import) sortinterp\.|\._[a-z]", source)
    assert set(re.findall(r"\bsi\.(\w+)", source)) <= set(si.__all__)
    assert any("".join(cell["source"]).startswith("## Exercise") for cell in cells)


@pytest.mark.parametrize("name", FEWEST_VIEWS)
def test_a_page_draws_every_view_with_no_error_and_no_outside_request(browser, name):  # noqa: F811
    with browser.open(SITE / f"{name}.html", width=390) as visit:
        assert visit.wait_for_views() >= FEWEST_VIEWS[name]
        assert visit.page.evaluate("document.documentElement.scrollWidth") <= 390


def test_no_page_loads_anything_from_outside():
    pages = list(SITE.rglob("*.html"))
    assert len(pages) > len(FEWEST_VIEWS)
    outside = re.compile(r"""<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)=["']?(?:https?:)?//""")
    assert [page.name for page in pages if outside.search(page.read_text())] == []


def test_the_front_page_explorer_makes_the_agents_swap(browser):  # noqa: F811
    sequence = [3, 1, 2, 6, 5, 4]
    with browser.open(SITE / "index.html") as visit:
        visit.page.get_by_role("button", name="Step").click()
        for panel, name in zip(visit.page.locator(".panel").all(), ["agent-narrow", "agent-wide"], strict=True):
            shown = [int(item) for item in panel.locator(".item").all_inner_texts()]
            assert shown == si.load(name).sort(sequence).states[1]


def test_search_works_from_a_folder(browser):  # noqa: F811
    with browser.open(SITE / "limits.html") as visit:
        visit.page.locator(".md-search__input").press_sequentially("logit_attribution")
        visit.page.locator(".md-search-result__link[href*='reference/probes.html']").first.wait_for(state="attached")


def test_the_reference_has_every_public_function_and_class():
    text = "".join(page.read_text() for page in (SITE / "reference").glob("*.html"))
    members = [getattr(package, name) for package in (si, si.views, si.rasp) for name in package.__all__]
    paths = [f"{m.__module__}.{m.__name__}" for m in members if inspect.isfunction(m) or inspect.isclass(m)]
    assert [path for path in paths if path.startswith("sortinterp.") and f'id="{path}"' not in text] == []
