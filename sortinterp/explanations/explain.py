"""One call that explains a model of any kind."""

from typing import Any

from sortinterp import checks
from sortinterp.explanations.agents import explain_agent
from sortinterp.explanations.explanation import Explanation
from sortinterp.models.agent import as_agent, with_task


def explain(model: Any, *, agreement: float = 0.9, seed: int = 0, progress: bool | None = None) -> Explanation:
    """The simplest program that does what a model does, with how often the two agree on held-out inputs.

    Args:
        model: An agent on any `SwapTask`, from a transformer or from any policy.
        agreement: The share of inputs on which a description must give the model's own output in order to fit.
        seed: Draws the inputs, and which of them are held out.
        progress: Whether to show a progress bar; by default, in a terminal or a notebook.

    Example:
        >>> found = si.explain(si.load("agent-unordered"))
        >>> found.best
        'greatest left item'
        >>> exec(found.source())
        >>> run([2, 0, 1, 5, 4, 3])
        3
    """
    agreement, seed = checks.real("agreement", agreement, 0, 1, above=True), checks.seed(seed)
    return explain_agent(as_agent(with_task(model)), agreement=agreement, seed=seed, progress=progress)
