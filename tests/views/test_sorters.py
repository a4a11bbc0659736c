import numpy as np
import pandas as pd
import pytest

import sortinterp as si
from sortinterp.views.core.pages import Page
from tests.browser import browser  # noqa: F401
from tests.sorter_helpers import trained_sorter

SEQUENCE, OTHER = [3, 1, 4, 1], [0, 2, 2, 4]
SHORT = {"burn_in": 2, "draws": 8}


def test_unreliable_estimates_are_never_on_the_curve():
    warnings = ["negative: ...", "", "drifting: ...", "diverged: ...", "diverged: ...", ""]
    table = pd.DataFrame({"step": range(6), "llc": [-1.4, 2, 3, 1e9, np.nan, 4], "std": 0.1, "warnings": warnings})
    figure = si.views.llc_over_training(table.assign(reliable=table.warnings == ""))
    drawn = {trace.name: (list(trace.x), list(trace.y)) for trace in figure.data}
    np.testing.assert_equal(drawn["reliable estimates"][1], [np.nan, 2, np.nan, np.nan, np.nan, 4])
    assert drawn["unreliable"] == ([2], [3])
    assert drawn["negative or diverged (no value)"] == ([0, 3, 4], [0, 0, 0])


def test_the_traces_of_an_unreliable_estimate_say_so():
    figure = si.views.llc_traces(si.estimate_llc(trained_sorter(), step_size=1, **SHORT))
    assert figure.layout.title.text == "Unreliable LLC estimate (diverged)"
    assert "estimate" not in [trace.name for trace in figure.data]


def test_benchmarks_are_marked_where_they_stay_met():
    sorter = trained_sorter()
    marks = [trace.x[0] for trace in si.views.benchmarks(sorter).data if trace.marker.symbol == "diamond"]
    assert marks == sorter.milestones().stays_met.tolist()


@pytest.mark.parametrize("view", ["benchmarks", "llc_traces", "llc_calibration", "attention_entropy", "low_rank"])
def test_a_view_given_the_wrong_thing_says_what_it_draws(view):
    with pytest.raises(TypeError, match="this view draws"):
        getattr(si.views, view)(si.reference_agent(3))


@pytest.mark.slow
def test_every_view_of_a_sorter_renders(browser, tmp_path):  # noqa: F811
    sorter, views = trained_sorter(), si.views
    compiled = si.rasp.compile(si.rasp.sort(), vocab=range(5), max_length=4)
    figures = [
        *(view(sorter) for view in (views.benchmarks, views.training_curve, views.snapshots, views.embeddings)),
        *(view(sorter, SEQUENCE) for view in (views.attention, views.attention_matrix)),
        *(view(sorter, SEQUENCE) for view in (views.residual_stream, views.mlp_activations)),
        views.patching(si.patch(sorter, SEQUENCE, OTHER)),
        views.patching(si.ablate(sorter, SEQUENCE, site="mlp_out")),
        views.logit_lens(si.logit_lens(sorter, SEQUENCE)),
        views.logit_attribution(si.logit_attribution(sorter, SEQUENCE)),
        views.circuits(si.circuits(sorter)),
        views.linear_probe(si.linear_probe(sorter)),
        views.comparison(si.compare(compiled, sorter, samples=100)),
        views.attention_entropy(si.attention_entropy(sorter)),
        views.low_rank(si.low_rank(sorter, ranks=[1, 16])),
        views.llc_traces(si.estimate_llc(sorter, **SHORT)),
        views.llc_calibration(si.calibrate_llc(sorter, step_size=[1e-6, 1], localization=1e4, **SHORT)),
        views.llc_over_training(si.llc_over_training(sorter, **SHORT)),
    ]
    page = Page("A sorter")
    for figure in figures:
        page.view(figure)
    with browser.open(page.save(tmp_path / "sorter.html")) as visit:
        assert visit.wait_for_views() == len(figures)
