"""What the reports share: a study's opening, and the views of one agent."""

from typing import Any

import pandas as pd

from sortinterp import views
from sortinterp.papers.study import Reproduction
from sortinterp.probes.agents.causal import causal_tests
from sortinterp.studies import claims
from sortinterp.tasks.permutations import permutations
from sortinterp.views.core.pages import Page, Tone

_EXAMPLES = 6
_TONES: dict[str, Tone] = {
    claims.REPRODUCED: "good",
    claims.SAME_DIRECTION: "mixed",
    claims.NOT_REPRODUCED: "bad",
    claims.NOT_TESTED: "neutral",
}


def study_page(done: Reproduction, title: str, introduction: str) -> Page:
    """A page that says how the study was run, and holds its claims with their verdicts."""
    made = done.provenance
    page = Page(title, f"sortinterp {made['version']}, {made['seconds'] / 60:.1f} minutes on {made['hardware']}")
    page.paragraph(introduction).code(made["command"])
    if made["quick"]:
        page.note(
            "This is the quick run: a small grid with few seeds, whose intervals are rough. Claims that it cannot "
            "test are marked so. Leave out --quick for the whole study."
        )
    if len(done.claims):
        counts = done.claims.verdict.value_counts()
        page.section("The paper's claims").facts({verdict: int(counts.get(verdict, 0)) for verdict in _TONES})
        tested_first = done.claims.sort_values("verdict", key=lambda words: words == claims.NOT_TESTED, kind="stable")
        page.table(claims.readable(tested_first), tones=_TONES).paragraph(claims.RULE)
    return page


def best_agent(runs: pd.DataFrame) -> Any:
    """The row of the best-ordered agent among the most accurate."""
    return runs.sort_values(["accuracy", "order"], ascending=False, kind="stable").iloc[0]


def add_agent(page: Page, agent: Any) -> None:
    """Add one agent's attention, causal tests and training curve."""
    page.view(views.attention(agent, permutations(agent.length, samples=_EXAMPLES)))
    page.view(views.causal_tests(causal_tests(agent)))
    if len(agent.history):
        page.view(views.training_curve(agent))
