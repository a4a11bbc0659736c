import io
import subprocess
import sys

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pytest
from IPython.core.formatters import DisplayFormatter
from playwright.sync_api import expect

import sortinterp as si
from sortinterp.studies.answers import readable as readable_answers
from sortinterp.studies.claims import readable
from sortinterp.views.core.figures import add_line, new_figure
from sortinterp.views.core.heatmaps import Grid, heatmap
from sortinterp.views.core.pages import Page
from sortinterp.views.core.view import script, write_scripts
from tests.browser import chromium_path, on_both_screens
from tests.helpers import random_agent

AWKWARD = "</script><b>%{y} $x$ &lt; <!--"
AGENT = si.reference_agent(4)


def one_of_each_kind():
    return [si.views.last_row(AGENT, [3, 1, 2, 4]), si.views.episode(AGENT, [3, 1, 2, 4]), si.views.explorer(AGENT)]


def hover_text(page, target):
    target.scroll_into_view_if_needed()
    box = target.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=2)
    return page.locator(".hovertext").text_content()


@pytest.mark.slow
def test_twenty_views_share_their_scripts_and_all_are_drawn(browser, tmp_path):
    report = Page("Twenty")
    for sequence in si.permutations(4)[:10]:
        report.view(si.views.attention(AGENT, sequence)).view(si.views.attention_matrix(AGENT, sequence))
    source = report.paragraph("The end.").html()
    assert source.count(script("plotly")) == source.count(script("circuitsvis")) == 1
    assert len(source) < len(script("plotly")) + len(script("circuitsvis")) + 200_000
    with browser.open(report.save(tmp_path / "twenty.html")) as visit:
        assert visit.wait_for_views() == 20
        assert visit.page.locator(".heatmaplayer image").count() == 10
        visit.page.wait_for_function(
            """() => [...document.querySelectorAll("canvas")].filter((canvas) => canvas.getContext("2d")
                .getImageData(0.6 * canvas.width, 0.7 * canvas.height, 1, 1).data[3] > 0).length === 10"""
        )
        assert visit.page.locator("main > p").inner_text() == "The end."


@pytest.mark.slow
def test_hovering_names_a_cell_that_has_no_tick(browser, tmp_path):
    labels = [f"<b>{at}" for at in range(101)]
    figure = heatmap("Many", Grid(np.eye(101), labels, labels, "column", "row"), "value")
    assert "50" not in "".join(figure.layout.xaxis.ticktext)
    for width in (1100, 400):
        with browser.open(figure.save(tmp_path / "many.html"), width=width, height=1200) as visit:
            hover_text(visit.page, visit.page.locator(".heatmaplayer image"))
            expect(visit.page.locator(".hovertext")).to_have_text("row: <b>50column: <b>50value: 1", timeout=60_000)


def test_text_stays_text_everywhere_and_hover_shows_it(browser, tmp_path):
    line = new_figure(AWKWARD, AWKWARD, AWKWARD, subtitle=AWKWARD)
    add_line(line, [AWKWARD], [0.25], AWKWARD, notes=[AWKWARD])
    grid = heatmap("cells", Grid([[0.75]], [AWKWARD], [AWKWARD], AWKWARD, AWKWARD, AWKWARD, [[AWKWARD]]), AWKWARD)
    report = Page(AWKWARD, AWKWARD).section(AWKWARD).paragraph(AWKWARD).note(AWKWARD).code(AWKWARD).bullets([AWKWARD])
    report.facts({AWKWARD: AWKWARD}).table(pd.DataFrame({AWKWARD: [AWKWARD]}), AWKWARD).view(line, AWKWARD).view(grid)
    with browser.open(report.save(tmp_path / "text.html")) as visit:
        page = visit.page
        assert page.title() == AWKWARD
        assert page.locator("b").count() == 0
        words = page.locator("h1, h2, main p, code, li, dt, dd, th, td, figcaption").all_text_contents()
        assert words == [AWKWARD] * 13
        for label in ["gtitle", "gtitle-subtitle", "xtitle", "ytitle", "legendtext", "annotation-text", "cbtitle"]:
            assert page.locator(f".{label}").first.text_content() == AWKWARD
        assert list(filter(None, page.locator(".xtick").all_text_contents())) == [AWKWARD] * 2
        assert f"{AWKWARD}: 0.25{AWKWARD}" in hover_text(page, page.locator(".scatterlayer .point"))
        shown = hover_text(page, page.locator(".heatmaplayer image"))
        assert shown.count(AWKWARD) == 6
        assert shown.endswith("0.75")


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.slow
def test_notebook_outputs_draw_offline_beside_a_module_loader(browser, tmp_path, monkeypatch, served):
    if served:
        monkeypatch.setenv("SORTINTERP_SCRIPT_URL", "assets/")
        write_scripts(tmp_path / "assets")
    bundles = [DisplayFormatter().format(view)[0] for view in one_of_each_kind()[not served :] * 2]
    assert all(set(bundle) == {"text/plain", "text/html"} for bundle in bundles)
    assert all((len(bundle["text/html"]) < 10_000) == served for bundle in bundles)
    loader = "<script>define = () => { throw new Error('define was called'); }; define.amd = {};</script>"
    (tmp_path / "notebook.html").write_text(loader + "".join(bundle["text/html"] for bundle in bundles))
    with browser.open(tmp_path / "notebook.html") as visit:
        assert visit.wait_for_views() == len(bundles)
        assert visit.page.locator("script[src]").count() == 3 * served
        assert "trust the notebook" not in visit.page.locator("body").inner_text()


@on_both_screens
def test_on_any_screen_a_verdict_is_read_without_scrolling_sideways(browser, tmp_path, screen):
    claims, answers = readable(si.results("width", table="claims")), si.results("extensions", table="answers")
    report = Page("Claims").table(claims, tones={"Reproduced": "good"}).table(readable_answers(answers))
    with browser.open(report.save(tmp_path / "claims.html"), **screen) as visit:
        assert visit.page.locator(".badge").count() > 0
        assert visit.needs_scrolling("td") + visit.layout_faults() == []


@on_both_screens
def test_a_results_table_in_a_notebook_is_read_without_scrolling_sideways(browser, tmp_path, screen):
    outputs = "".join(result._repr_html_() for result in (si.explain(AGENT), si.evaluate(AGENT)))
    (tmp_path / "results.html").write_text(f'<meta name="viewport" content="width=device-width">{outputs}', "utf-8")
    with browser.open(tmp_path / "results.html", **screen) as visit:
        assert visit.needs_scrolling("p, td, .cards") == []
        label = visit.page.locator("td:last-child").first.evaluate("cell => getComputedStyle(cell, '::before').content")
        assert label == ('"fits: "' if screen["width"] < 700 else "none")


@on_both_screens
@pytest.mark.slow
def test_a_saved_page_follows_the_dark_scheme_as_it_changes(browser, tmp_path, screen):
    from PIL import Image

    report = Page("Dark").note("A note.").table(pd.DataFrame({"Verdict": ["Yes"]}), tones={"Yes": "good"})
    for view in one_of_each_kind():
        report.view(view)
    with browser.open(report.save(tmp_path / "dark.html"), color_scheme="light", **screen) as visit:

        def brightness():
            shots = (part.screenshot() for part in visit.page.locator("header, .sortinterp-view").all())
            return np.array([np.median(Image.open(io.BytesIO(shot)).convert("L")) for shot in shots])

        assert brightness().min() > 230
        visit.page.emulate_media(color_scheme="dark")
        expect(visit.page.locator(".main-svg").first).to_have_css("background-color", "rgb(30, 33, 41)")
        assert brightness().max() < 50
        assert visit.faint_text() == []


@on_both_screens
def test_each_copy_of_an_output_is_drawn_and_keeps_its_locked_head_along_the_slider(browser, tmp_path, screen):
    output = si.views.attention(random_agent(4, n_heads=3, d_head=4), si.permutations(4)[:3])._repr_html_()
    (tmp_path / "copies.html").write_text('<meta name="viewport" content="width=device-width">' + output * 2)
    with browser.open(tmp_path / "copies.html", **screen) as visit:
        first, second = visit.page.locator(".sortinterp-view").all()
        for head, frame in [(2, 1), (None, 2), (1, 0), (None, 1)]:
            if head:
                second.locator("h4:visible").nth(head).click()
                locked = f"layer 0, head {head} Zoomed"
            second.locator("output").hover()  # since a head under the pointer shows, locked or not
            second.get_by_role("slider").fill(str(frame))
            expect(second.locator("h3:visible").last).to_have_text(locked)
        expect(first.locator("h3:visible").last).to_have_text("layer 0, head 0 Zoomed")


def test_the_harness_notices_errors_and_outside_requests(browser, tmp_path):
    (tmp_path / "bad.html").write_text('<img src="http://outside.invalid/a.png"><script>missing()</script>')
    with browser.open(tmp_path / "bad.html", check=False) as visit:
        assert visit.outside_requests == ["http://outside.invalid/a.png"]
        assert "missing is not defined" in visit.errors


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)])
def test_without_chromium_tests_skip_unless_it_is_required(monkeypatch, tmp_path, required, outcome):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SORTINTERP_REQUIRE_BROWSER", required)
    with pytest.raises(outcome, match="no chromium"):
        chromium_path()


def test_saving(tmp_path):
    for view in one_of_each_kind():
        path = view.save(str(tmp_path / "new folder" / "view.html"))
        assert path.read_bytes().decode() == view.html()
        with pytest.raises(ValueError, match=r"End the name in \.html"):
            view.save(tmp_path / ("view.csv" if isinstance(view, go.Figure) else "view.PNG"))
        with pytest.raises(IsADirectoryError):
            view.save(tmp_path)


def test_views_of_a_foldable_agent_do_not_import_torch():
    code = """
import sys, sortinterp as si
agent, views = si.reference_agent(4), si.views
for view in (views.episode(agent, [3, 1, 2, 4]), views.attention_by_token(agent), views.explorer(agent)):
    view.html()
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_tables_format_numbers_and_missing_values():
    table = pd.DataFrame({"steps": [1_000_000, 2], "share": [0.5, np.nan], "done": [True, False], "r": [0.12345, None]})
    source = Page("Table").table(table, formats={"share": ".0%"}).html()
    cells = [cell.split(">")[-1] for cell in source.split("</td>")[:-1]]
    assert cells == ["1,000,000", "50%", "yes", "0.123", "2", "\N{EN DASH}", "no", "\N{EN DASH}"]
