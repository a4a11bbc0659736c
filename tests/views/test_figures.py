import copy
import html
import json
import pickle
import re
import struct
import sys

import numpy as np
import plotly.graph_objects as go
import plotly.io as pio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from IPython.core.formatters import DisplayFormatter

import sortinterp as si
from sortinterp.views.core import theme
from sortinterp.views.core.figures import PLOTLY_MIME_TYPE, add_line, new_figure, new_panels
from sortinterp.views.core.fitting import fitted, wrapped
from sortinterp.views.core.heatmaps import Grid, heatmap
from sortinterp.views.core.pages import Page
from tests.browser import DESKTOP, PHONE, chromium_path

AGENT = si.reference_agent(4)


def crowded_figure():
    """Long words everywhere, five panels, close ticks and a long legend."""
    words, widths = "a rather long name for one small part of a figure", [2, 4, 6, 8, 10, 12, 16, 24, 32, 64, 96, 128]
    figure, places = new_panels(words, [words[:26]] * 5, words[:26], words[:26], subtitle=words * 3, share_y=True)
    for index in range(10):
        add_line(figure, widths, np.sqrt(widths) * index, f"{index} {words}", **places[index % 5])
    return figure.update_xaxes(type="log", tickvals=widths).update_layout(height=900)


def crowded_heatmap():
    labels = [f"label number {number}" for number in range(12)]
    return heatmap("Cells", [Grid(np.eye(12), labels, labels, "x", "y", "panel")] * 2, "measure")


def test_figures_are_plotlys_own_and_leave_its_defaults_alone():
    defaults = pio.templates.default, pio.renderers.default, list(pio.templates)
    figure = si.views.attention_matrix(AGENT)
    assert isinstance(figure, go.Figure)
    assert (pio.templates.default, pio.renderers.default, list(pio.templates)) == defaults
    for twin in (copy.deepcopy(figure), pickle.loads(pickle.dumps(figure))):
        assert "<title>Changed</title>" in twin.update_layout(title="Changed").html()
    assert "Changed" not in figure.layout.title.text


@given(st.text(alphabet="<>&%{}$;#ablt/ 37"))
def test_escaped_text_holds_no_markup_and_reads_back(words):
    escaped = theme.text(words)
    assert not set(escaped) & set("<>%$")
    assert html.unescape(escaped) == words


@pytest.mark.parametrize(
    ("values", "limits"),
    [([-1, 3], (-3, 3)), ([-5, np.nan], (-5, 5)), ([0.5, 2], (0, 2)), ([-1e-12, 2], (0, 2)), ([0, 0], (0, 1))],
)
def test_a_scale_with_negative_values_is_centred_on_zero(values, limits):
    scale = heatmap("title", Grid([values], "ab", "r", "x", "y"), "measure").layout.coloraxis
    assert (scale.cmin, scale.cmax) == limits


def test_a_band_leaves_a_hole_where_there_is_no_interval():
    figure = new_figure("title")
    add_line(figure, [1, 2, 3, 4], [2, 2, 2, 2], "line", low=[1, 0, np.nan, 1], high=[3, 4, np.nan, 5])
    bands = [(list(trace.x), list(trace.y)) for trace in figure.data if trace.fill]
    assert bands == [([1, 2, 2, 1], [3, 4, 0, 1]), ([4, 4], [5, 1])]


@given(st.text(alphabet="<>&%ab _", max_size=60), st.integers(20, 200))
def test_wrapping_keeps_the_text_and_breaks_no_entity(words, room):
    lines = [html.unescape(line) for line in wrapped(theme.text(words), room, 10).split("<br>")]
    assert "".join(lines).replace(" ", "") == words.replace(" ", "")
    assert max(map(len, lines)) <= max(4, room // 6 + 1)


def test_a_long_name_breaks_between_its_words():
    assert wrapped("contains_all_inputs 99%", 100, 10) == "contains_all_<br>inputs 99%"


def test_a_figure_of_no_panels_says_that_it_is_empty():
    figure, places = new_panels("Title", [], "x", "y", share_y=True)
    assert places == []
    assert "nothing to draw" in figure.html()


def test_a_narrow_figure_has_its_panels_in_one_column_in_order():
    figure = crowded_figure()
    before = figure.to_json()
    layout = fitted(figure, 340).layout
    axes = [(layout[f"xaxis{number}"], layout[f"yaxis{number}"]) for number in ("", 2, 3, 4, 5)]
    assert all(x["domain"] == pytest.approx([0, 1]) and y["showticklabels"] and y["title"]["text"] for x, y in axes)
    edges = [edge for _, y in axes for edge in y["domain"][::-1]]
    assert edges == sorted(edges, reverse=True)
    assert figure.to_json() == before
    assert fitted(pickle.loads(pickle.dumps(figure)), 340).layout["height"] == layout["height"]


@pytest.mark.slow
def test_on_a_phone_figures_fit_and_a_swipe_scrolls(browser, tmp_path):
    report = Page("Crowded").view(crowded_heatmap()).view(crowded_figure())
    with browser.open(report.save(tmp_path / "crowded.html"), **PHONE) as visit:
        assert visit.layout_faults() == []
        plot = visit.page.locator(".js-plotly-plot").last
        before = plot.evaluate("(plot) => [plot.layout.xaxis.range, plot.layout.yaxis.range]")
        assert visit.swipe_up(plot.locator(".nsewdrag").first) > 50
        assert plot.evaluate("(plot) => [plot.layout.xaxis.range, plot.layout.yaxis.range]") == before

        visit.page.set_viewport_size({"width": 760, "height": 800})
        visit.page.wait_for_function("(plot) => plot.layout.width > 700", arg=plot.element_handle())
        assert visit.layout_faults() == []


@pytest.mark.slow
def test_the_harness_notices_text_that_is_cut_covered_or_faint(browser, tmp_path):
    figure = new_figure("far too long " * 30).add_scatter(x=[0, 1], y=[0, 1])
    figure.update_xaxes(tickvals=[0.5, 0.501], ticktext=["one", "other"], tickangle=0)
    cells = heatmap("cells", Grid([[0, 1]], "ab", "r", "x", "y"), "measure").update_coloraxes(colorscale="Greys")
    report = Page("Bad").view(figure).view(cells).view(si.views.explorer(AGENT, sequence=[1, 2, 4, 333], rules=False))
    with browser.open(report.code("1234567890").save(tmp_path / "bad.html"), **DESKTOP) as visit:
        visit.page.add_style_tag(content="pre { width: 3ch; overflow: hidden } footer { color: silver }")
        visit.page.get_by_text("333").first.evaluate("(item) => item.style = 'font-size: 200px; white-space: pre'")
        text, ticks, title, item = visit.layout_faults()
        cell, footer = visit.faint_text()
    assert (text, item) == ("1234567890 is cut", "the explorer's item 333 is cut")
    assert title.endswith("is cut")
    assert ticks.endswith("other is on one")
    assert cell == "1.00 has a contrast of 1.0"
    assert footer.startswith("Made with")


def luminance(colour):
    channels = np.array(list(bytes.fromhex(colour[1:]))) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


@pytest.mark.parametrize("values", [[0, 1], [-1, 1]])
def test_text_on_a_heatmap_has_a_contrast_of_5_to_1_with_every_cell(values):
    figure = heatmap("title", Grid([values], "ab", "r", "x", "y"), "measure")
    assert figure.data[0].textfont.color == "black"
    assert min((luminance(colour) + 0.05) / 0.05 for _, colour in figure.layout.coloraxis.colorscale) >= 5


def test_a_pdf_has_the_size_asked_for(tmp_path):
    chromium_path()
    content = si.views.attention_matrix(AGENT).save(tmp_path / "new" / "matrix.PDF", width=3.25, height=4).read_bytes()
    (box,) = re.findall(rb"/MediaBox \[0 0 ([\d.]+) ([\d.]+)\]", content)
    np.testing.assert_allclose(np.array(box, float) / 72, [3.25, 4], atol=0.02)


@pytest.mark.slow
def test_a_png_has_300_dots_an_inch_and_an_svg_has_8_point_ticks(tmp_path):
    chromium_path()
    figure = si.views.last_row(AGENT, [3, 1, 2, 4])
    assert struct.unpack(">I", figure.save(tmp_path / "row.png").read_bytes()[16:20]) == (6.5 * 300,)
    source = figure.save(tmp_path / "row.svg", width=3.25).read_text()
    width, units = (float(re.search(pattern, source)[1]) for pattern in (r'width="([\d.]+)"', r'viewBox="0 0 (\d+)'))
    tick = float(re.search(r'class="xtick".*?font-size: (\d+)px', source)[1])
    assert (width / 96, tick * width / units * 72 / 96) == pytest.approx((3.25, 8), abs=0.02)


def test_an_image_that_cannot_be_made_says_why_and_leaves_no_file(tmp_path, monkeypatch):
    figure, path = new_figure("title").add_scatter(x=[1], y=[1]), tmp_path / "figure.pdf"
    with pytest.raises(ValueError, match="width, in inches, must be"):
        figure.save(path, width=800)
    with pytest.raises(ValueError, match="no room at that height"):
        figure.save(path, height=1)
    with pytest.raises(ValueError, match="a page fits its window"):
        figure.save(tmp_path / "figure.html", width=4)
    monkeypatch.setenv("BROWSER_PATH", str(tmp_path / "no browser"))
    with pytest.raises(RuntimeError, match="needs Chrome or Chromium"):
        figure.save(path)
    monkeypatch.setitem(sys.modules, "kaleido", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install .*sortinterp\[images\]"):
        figure.save(path)
    assert list(tmp_path.iterdir()) == []


def test_a_figure_in_a_notebook_is_only_its_data_unless_another_renderer_is_chosen(monkeypatch):
    figure = si.views.attention_matrix(AGENT)
    monkeypatch.setattr(pio.renderers, "default", "plotly_mimetype+notebook")  # Plotly's choice in Jupyter
    bundle, _ = DisplayFormatter().format(figure)
    assert set(bundle) == {"text/plain", PLOTLY_MIME_TYPE}
    assert len(json.dumps(bundle)) < 10_000
    monkeypatch.setattr(pio.renderers, "default", "colab")
    assert set(DisplayFormatter().format(figure)[0]) == {"text/plain", "text/html"}
