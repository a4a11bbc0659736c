"""The extensions study's two main figures, each with its caption."""

from sortinterp.papers.cells import where
from sortinterp.papers.extensions import design
from sortinterp.papers.extensions.design import RATE, recipe_agents
from sortinterp.papers.figures import lines
from sortinterp.papers.study import Reproduction
from sortinterp.views.core.figures import Figure
from sortinterp.views.runs.sweeps import compact

SCORES = {"accuracy": "Accuracy", "order": "Order", "top1": "Swaps at the largest gap"}
WIDTH_AXIS = "Width (d_model)"


def width_and_length(done: Reproduction) -> tuple[Figure, str]:
    agents = recipe_agents(done.results)
    steps = ", ".join(f"{compact(each)} at length {n}" for n, each in agents.groupby("length").steps.max().items())
    figure = lines("Width and length", agents, "d_model", WIDTH_AXIS, SCORES, "length")
    return figure, f"All agents, accurate or not. Longer sequences also train for more steps: {steps}."


def two_widths(done: Reproduction) -> tuple[Figure, str]:
    agents = where(done.results, sweep="shapes", learning_rate=RATE)
    figure = lines("d_model and d_head apart", agents, "d_model", WIDTH_AXIS, SCORES, "d_head")
    return figure, f"Agents of length {design.SHAPE_LENGTH}, trained with the paper's settings."
