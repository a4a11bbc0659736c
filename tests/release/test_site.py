"""The built site, opened from its folder in Chromium with the network off. Run `make docs` first."""

import html
import inspect
import json
import re
import zlib
from pathlib import Path

import pytest

import sortinterp as si
from docs.hooks.tutorials import printed
from sortinterp.result import html_table
from tests.browser import DESKTOP, PHONE, browser  # noqa: F401

ROOT = Path(__file__).resolve().parents[2]
SITE = ROOT / "site"
TUTORIALS = sorted(file.stem for file in (ROOT / "tutorials").glob("*.ipynb"))
FEWEST_VIEWS = {"index": 1, "results": 4} | {f"tutorials/{name}": 2 for name in TUTORIALS}
PAGES = sorted(file.relative_to(ROOT / "docs").with_suffix("").as_posix() for file in (ROOT / "docs").rglob("*.md"))
PAGES += [f"tutorials/{name}" for name in TUTORIALS]
# Layout depends on the width and colours on the theme, so two visits try both of each.
SCREENS = {"dark phone": PHONE | {"color_scheme": "dark"}, "light desktop": DESKTOP | {"color_scheme": "light"}}

# All that a gesture could change in a view: a figure's ranges, a slider's place, and an explorer's weights.
STATE = """(view) => JSON.stringify([
    Object.values(view.querySelector(".js-plotly-plot")?.layout ?? {}).map((setting) => setting?.range),
    view.querySelector("input")?.value,
    [...view.shadowRoot?.querySelectorAll("[role=slider]") ?? []].map((bar) => bar.ariaValueNow),
])"""


@pytest.mark.parametrize("name", TUTORIALS)
def test_a_tutorial_is_stored_with_small_outputs_of_its_present_code_and_uses_only_the_public_api(name):
    text = (ROOT / "tutorials" / f"{name}.ipynb").read_text()
    notebook = json.loads(text)
    cells = notebook["cells"]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    source = "\n".join("".join(cell["source"]) for cell in code)
    assert notebook["metadata"]["outputs_of"] == zlib.crc32(source.encode()), "run make tutorials"
    assert text.count('"image/png"') >= FEWEST_VIEWS[f"tutorials/{name}"]
    assert len(text) < 200_000
    assert "<script" not in text
    assert not re.search(r"(from|import) sortinterp\.|\._[a-z]", source)
    assert set(re.findall(r"\bsi\.(\w+)", source)) <= set(si.__all__)
    assert any("".join(cell["source"]).startswith("## Exercise") for cell in cells)


@pytest.mark.parametrize("screen", SCREENS)
@pytest.mark.parametrize("name", PAGES)
def test_a_page_draws_every_view_and_nothing_is_cut_off_covered_or_faint(browser, name, screen):  # noqa: F811
    with browser.open(SITE / f"{name}.html", **SCREENS[screen]) as visit:
        assert visit.wait_for_views() >= FEWEST_VIEWS.get(name, 0)
        assert visit.page.evaluate("getComputedStyle(document.body).colorScheme") == screen.split()[0]
        assert visit.layout_faults() + visit.faint_text() == []
        assert visit.needs_scrolling(".cards td, .output .prose") == []


def test_a_printed_result_has_whole_sentences_and_the_table_that_a_notebook_shows():
    for result in (si.explain(si.reference_agent(5)), si.evaluate(si.reference_agent(5))):
        shown = printed(f"{result}\nMore words.")
        assert html_table(result._table()) in shown
        assert all(html.escape(sentence) in shown for sentence in [*result._sentences(), "More words."])
    assert "<table" not in printed("  name  value\n  a long name  1")


@pytest.mark.parametrize("name", ["index", "results", f"tutorials/{TUTORIALS[0]}"])
def test_a_swipe_over_a_view_scrolls_and_changes_nothing(browser, name):  # noqa: F811
    with browser.open(SITE / f"{name}.html", **PHONE) as visit:
        for view in visit.page.locator(".sortinterp-view").all()[:4]:
            before = view.evaluate(STATE)
            assert visit.swipe_up(view.locator(".nsewdrag, input[type=range]:visible, [role=slider]").first) > 50
            assert view.evaluate(STATE) == before


def test_the_switch_of_theme_redraws_the_figures(browser):  # noqa: F811
    with browser.open(SITE / "results.html", **SCREENS["light desktop"]) as visit:
        visit.page.get_by_title("Switch to the dark theme").click()
        visit.page.wait_for_function(
            """() => [...document.querySelectorAll(".js-plotly-plot .main-svg:first-child")]
                .every((figure) => figure.style.background === getComputedStyle(document.body).backgroundColor
                    && figure.style.background !== "rgb(255, 255, 255)")"""
        )


def test_a_notebook_downloads_from_a_page_on_disk(browser):  # noqa: F811
    notebook = ROOT / "tutorials" / f"{TUTORIALS[0]}.ipynb"
    with browser.open(SITE / "tutorials" / f"{notebook.stem}.html") as visit:
        with visit.page.expect_download() as download:
            visit.page.get_by_text("Download this notebook").click()
        assert download.value.suggested_filename == notebook.name
        assert download.value.path().read_bytes() == notebook.read_bytes()


def test_no_page_loads_anything_from_outside():
    pages = list(SITE.rglob("*.html"))
    assert len(pages) > len(FEWEST_VIEWS)
    outside = re.compile(r"""<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)=["']?(?:https?:)?//""")
    assert [page.name for page in pages if outside.search(page.read_text())] == []


def test_the_front_page_explorer_makes_the_agents_swap(browser):  # noqa: F811
    sequence = [6, 1, 2, 5, 4, 3]
    wide = si.evaluate(si.load("agent-wide"), sequence)
    assert (wide.order, wide.top1) == (1, 1)  # the example shows both observations
    with browser.open(SITE / "index.html") as visit:
        visit.page.get_by_role("button", name="Step").click()
        for panel, name in zip(visit.page.locator(".panel").all(), ["agent-narrow", "agent-wide"], strict=True):
            shown = [int(item) for item in panel.locator(".item").all_inner_texts()]
            assert shown == si.load(name).sort(sequence).states[1]


def test_search_works_from_a_folder_and_puts_the_guide_above_the_reference(browser):  # noqa: F811
    with browser.open(SITE / "limits.html", **DESKTOP) as visit:
        box, results = visit.page.locator(".md-search__input"), visit.page.locator(".md-search-result__item > a")
        for term in ["patch", "sweep", "certify", "explorer", "logit_attribution"]:
            box.clear()
            box.press_sequentially(term)
            visit.page.locator(f".md-search-result__link[href*='h={term}']").first.wait_for(state="attached")
            found = results.evaluate_all("(links) => links.map((link) => link.href)")
            assert "/reference/" not in found[0]
        assert any("reference/probes.html" in address for address in found)


def test_the_reference_has_every_public_function_and_class():
    text = "".join(page.read_text() for page in (SITE / "reference").glob("*.html"))
    members = [getattr(package, name) for package in (si, si.views, si.rasp) for name in package.__all__]
    paths = [f"{m.__module__}.{m.__name__}" for m in members if inspect.isfunction(m) or inspect.isclass(m)]
    assert [path for path in paths if path.startswith("sortinterp.") and f'id="{path}"' not in text] == []
