"""MkDocs hook: replace each `<!-- generated: name arguments -->` line by what the package and `data/` give.

It also fits every table to a phone.
"""

import inspect
import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.pages import Page
from mkdocs.utils import get_relative_url

import sortinterp as si
from sortinterp.papers.compiled import figures as sorter_study_figures
from sortinterp.papers.mechanisms import figures as mechanisms_figures
from sortinterp.papers.study import read_study
from sortinterp.papers.width import figures as width_figures
from sortinterp.studies.answers import readable as readable_findings
from sortinterp.studies.claims import readable
from sortinterp.views.core.view import SCRIPT_URL_VARIABLE, write_scripts
from sortinterp.workflows.catalogue import data_folder

SCRIPTS = "assets/views"
EXAMPLE = [6, 1, 2, 5, 4, 3]  # on which the wide agent shows both observations
MARKDOWN_TABLE = re.compile(r"<table>\n<thead>.*?</table>", re.DOTALL)
MARKER = re.compile(r"^<!-- generated: (.+) -->$", re.MULTILINE)


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    def generate(marker: re.Match[str]) -> str:
        name, *arguments = marker[1].split()
        return GENERATORS[name](*arguments)

    if page.url.startswith("reference/"):  # a search shows the page that explains a term first
        page.meta["search"] = {"boost": 0.01}
    with mock.patch.dict(os.environ, {SCRIPT_URL_VARIABLE: get_relative_url(SCRIPTS, page.url)}):
        return MARKER.sub(generate, markdown)


def on_page_content(content: str, **_: Any) -> str:
    return MARKDOWN_TABLE.sub(as_cards, content)


def as_cards(table: re.Match[str]) -> str:
    """A table whose cells carry their column's name, so that a phone can show each row as a card."""
    headings = [re.sub(r"<.*?>", "", heading) for heading in re.findall(r"<th\b.*?>(.*?)</th>", table[0])]
    starts = itertools.cycle(
        '<td data-name="{}"'.format(name.replace('"', "&quot;")) if name else "<td" for name in headings
    )
    return f'<div class="cards">{re.sub(r"<td", lambda _: next(starts), table[0])}</div>'


def on_post_build(config: MkDocsConfig) -> None:
    write_scripts(Path(config.site_dir) / SCRIPTS)


def embedded(view: si.views.View) -> str:
    return f'<div class="output generated" data-search-exclude>\n{view._repr_html_()}\n</div>'


def markdown_table(table: pd.DataFrame) -> str:
    rows = [table.columns, ["---"] * len(table.columns), *table.fillna("\N{EN DASH}").itertuples(index=False)]
    return "\n".join("| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |" for row in rows)


def explorer() -> str:
    agents = {"Narrow": si.load("agent-narrow"), "Wide": si.load("agent-wide")}
    return embedded(si.views.explorer(agents, sequence=EXAMPLE))


def concept(name: str) -> str:
    """The picture of an episode, of the order in attention, or of the largest gap."""
    agent = si.load("agent-wide")
    if name == "order":
        return embedded(si.views.attention_by_token(agent))
    return embedded({"episode": si.views.episode, "gap": si.views.last_row}[name](agent, EXAMPLE))


def pretrained() -> str:
    models = si.pretrained()
    return markdown_table(pd.DataFrame({"Name": "`" + models.name + "`{ .unbroken }", "Model": models.description}))


def claims(study: str) -> str:
    shipped = si.results(study, table="claims")
    table = readable(shipped)
    counts = ", ".join(f"{verdict.lower()}: {count}" for verdict, count in table.Verdict.value_counts().items())
    table["Claim"] += table.pop("Note").map(lambda note: note and f"<br><small>{note}</small>")
    table["Ours"] += table.pop("95% interval").map(lambda interval: interval and f"<br><small>{interval}</small>")
    table["Verdict"] = [f"**{word}**{{ .{word.lower().replace(' ', '-')} }}" for word in table.Verdict]
    origin = f"From `{shipped.attrs['command']}`. Of {len(table)} claims, {counts}."
    return f"{origin}\n\n<div class='claims' markdown>\n\n{markdown_table(table)}\n\n</div>"


def answers(study: str, *topics: str) -> str:
    """Each question on these topics with its answer, and the findings behind it."""
    shipped, parts = si.results(study, table="answers"), []
    for topic in topics:
        for question, findings in shipped.groupby("topic").get_group(topic).groupby("question", sort=False):
            table = readable_findings(findings)
            needs = table.pop("Yes needs").fillna("").map(lambda word: word and f"<br><small>Yes needs: {word}</small>")
            table["Finding"] += needs
            parts += [f"**{question} {findings.answer.iloc[0]}.**", markdown_table(table)]
    return "\n\n".join(parts)


def width_figure(name: str) -> str:
    return embedded(getattr(width_figures, name)(si.results("width")))


def mechanisms(name: str) -> str:
    """A figure or a summary table of the mechanisms study."""
    made = getattr(mechanisms_figures, name)(read_study(data_folder() / "mechanisms").tables)
    return markdown_table(made) if isinstance(made, pd.DataFrame) else embedded(made)


def sorter_history(*columns: str) -> str:
    panels = {column: column.replace("_", " ").capitalize() for column in columns}
    history = si.results("compiled", table="history")
    return embedded(sorter_study_figures.history_panels(history, "Sorters over training", panels, 2))


def reference(package_name: str, *folders: str) -> str:
    """An entry for each function and class that a package exports from some of sortinterp's folders."""
    package = {"si": si, "si.views": si.views, "si.rasp": si.rasp}[package_name]
    modules = tuple(f"sortinterp.{folder}." for folder in folders)
    entries = []
    for name in sorted(package.__all__, key=str.lower):
        member = getattr(package, name)
        is_definition = inspect.isfunction(member) or inspect.isclass(member)
        if is_definition and member.__module__.startswith(modules):
            options = f"{{heading: {package_name}.{name}, toc_label: {name}}}"
            entries.append(f"::: {member.__module__}.{member.__name__}\n    options: {options}")
    return "\n\n".join(entries)


GENERATORS: dict[str, Callable[..., str]] = {
    function.__name__: function
    for function in (
        explorer,
        concept,
        pretrained,
        claims,
        answers,
        width_figure,
        mechanisms,
        sorter_history,
        reference,
    )
}
