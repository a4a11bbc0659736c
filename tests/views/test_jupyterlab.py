"""Notebooks in a real JupyterLab, on a local server with no network."""

import contextlib
import json
import os
import subprocess
import sys
import time

import nbformat
import pytest

from sortinterp.views.core.figures import PLOTLY_MIME_TYPE
from tests.browser import DESKTOP, LOCAL_SERVER, PHONE

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def served_notebook(path, sources):
    """Write a notebook of these cells, and give its address in a JupyterLab of its own."""
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)), metadata=kernel), path)
    home = path.parent
    folders = {f"JUPYTER_{name}_DIR": str(home / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    settings = home / "CONFIG/lab/user-settings/@jupyterlab/notebook-extension/tracker.jupyterlab-settings"
    settings.parent.mkdir(parents=True)
    settings.write_text('{"windowingMode": "none"}')  # draw the cells below the screen too
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    command += ["--expose-app-in-browser", "--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with subprocess.Popen(command, cwd=home, env=os.environ | folders, stderr=subprocess.DEVNULL) as server:
        try:
            while not list(home.glob("RUNTIME/jpserver-*-open.html")):
                assert server.poll() is None
                time.sleep(0.2)
            running = json.loads(next(home.glob("RUNTIME/jpserver-*.json")).read_text())
            yield f"{LOCAL_SERVER}{running['port']}/lab/tree/{path.name}?token={running['token']}"
        finally:
            server.terminate()


def command(page, name):
    page.evaluate("(name) => jupyterapp.commands.execute(name).then(() => null)", name)


def wait_for_kernel(page):
    page.get_by_text("| Idle").wait_for(state="attached")


def test_a_notebook_of_twenty_figures_is_light_and_draws_offline(browser, tmp_path):
    calls = ["attention_matrix(agent)", "last_row(agent, [3, 1, 2, 6, 5, 4])", "attention_by_token(agent)"]
    calls += ["embeddings(agent)", "training_curve(agent)"]
    sources = ['import sortinterp as si; agent = si.load("agent-wide")', *(f"si.views.{call}" for call in calls * 4)]
    path = tmp_path / "twenty.ipynb"
    with served_notebook(path, sources) as address, browser.open(address, check=False, **DESKTOP) as visit:
        wait_for_kernel(visit.page)
        command(visit.page, "notebook:run-all-cells")
        visit.page.locator(".jp-OutputArea .js-plotly-plot:has(.gtitle)").nth(19).wait_for(state="attached")
        command(visit.page, "docmanager:save")
        assert visit.outside_requests == []
    outputs = [output for cell in nbformat.read(path, 4).cells for output in cell.outputs]
    figures = [output for output in outputs if PLOTLY_MIME_TYPE in output.get("data", {})]
    assert len(figures) == 20
    assert len(json.dumps(figures, indent=1)) < 2_500_000


def test_a_saved_notebook_opens_again_with_every_view_and_no_error_text(browser, tmp_path):
    sources = [
        "import sortinterp as si; agent = si.train_agent(si.agent_config(length=4, d_model=8), steps=20_000)",
        "si.explain(agent)",
        "si.find_circuit(si.reference_agent(4))",
        "si.views.explorer(agent, rules=False)",
        "si.views.episode(agent, [3, 1, 4, 2])",
    ]

    def check(visit):
        page = visit.page
        page.locator(".sortinterp-view").nth(2).wait_for(state="attached")
        assert visit.wait_for_views() == 3
        figures = page.locator(".jp-RenderedPlotly:has(.gtitle, img[src])")  # a saved one is a picture until hovered
        figures.nth(1).wait_for(state="attached")
        text = "\n".join(page.locator(".jp-OutputArea").all_text_contents())
        assert [words for words in ("Error", "widget", "trust the notebook") if words in text] == []
        assert "training: 100%" in text
        assert "explaining" not in text  # a bar that is not meant to stay
        assert visit.needs_scrolling(".jp-OutputArea .cards") == []
        assert visit.outside_requests == []

    with served_notebook(tmp_path / "saved.ipynb", sources) as address:
        with browser.open(address, check=False, **DESKTOP) as visit:
            wait_for_kernel(visit.page)
            command(visit.page, "notebook:run-all-cells")
            for name in ("notebook:copy-cell", "notebook:paste-cell-below", "docmanager:save"):
                command(visit.page, name)
            check(visit)
            visit.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        for screen in (DESKTOP, PHONE):
            with browser.open(address, check=False, **screen) as visit:
                wait_for_kernel(visit.page)
                visit.page.evaluate("jupyterapp.shell.collapseLeft()")  # the list of files would fill a phone
                visit.page.wait_for_function("document.querySelector('.jp-Notebook').clientWidth > innerWidth / 2")
                check(visit)
