"""The explorer: a page that runs agents' folded tables in the browser. Its script is `static/explorer*.js`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sortinterp.models.agent import Agent
from sortinterp.models.folding import fold, folding_obstacle
from sortinterp.probes.hooks import probed_agent
from sortinterp.probes.inputs import unsorted_starts
from sortinterp.probes.tables import share_text
from sortinterp.tasks.inputs import ranks
from sortinterp.tasks.permutations import permutations
from sortinterp.views.core.arguments import one_sequence
from sortinterp.views.core.view import Drawing, FixedView, View
from sortinterp.views.models.agents import ordered_head


def explorer(agents: Any, *, sequence: Any = None) -> View:
    """An interactive page: step through a sort, see what predicts each swap, and drag attention to change it.

    Args:
        agents: An agent, a list of agents, or a dict from names to agents. They must sort one length, and have one
            attention-only layer with no norm and no hooks.
        sequence: The sequence that the page opens with.

    Example:
        >>> page = si.views.explorer({"built by hand": si.reference_agent(length=6)})
        >>> page.save("explorer.html").name
        'explorer.html'
    """
    named = _named(agents)
    lengths = {agent.length for _, agent in named}
    if len(lengths) > 1:
        listed = ", ".join(f"{name} sorts {agent.length}" for name, agent in named)
        raise ValueError(f"agents side by side share one sequence, but {listed}. Make an explorer for each length.")
    for name, agent in named:
        if obstacle := folding_obstacle(agent):
            raise ValueError(
                f"the explorer runs folded tables, and {name!r} cannot be folded: {obstacle}. "
                "sortinterp.views.episode and sortinterp.views.last_row show any agent."
            )
    (length,) = lengths
    values = permutations(length, samples=1) + 1 if sequence is None else one_sequence(sequence)
    ranks(values, length)
    if not all(abs(value) < float("inf") for value in values[0]):
        raise ValueError(f"the explorer takes finite numbers, but got {values[0].tolist()}.")
    data = {
        "length": length,
        "sequence": " ".join(map(str, values[0])),
        "agents": [_tables(name, agent) for name, agent in named],
    }
    return FixedView(Drawing("explorer", "Sorting explorer", data))


def _named(agents: Any) -> list[tuple[str, Agent]]:
    if isinstance(agents, Mapping):
        named = [(str(name), probed_agent(agent)) for name, agent in agents.items()]
    elif isinstance(agents, list | tuple):
        named = [(f"Agent {number}", probed_agent(agent)) for number, agent in enumerate(agents, start=1)]
    else:
        named = [("Agent", probed_agent(agents))]
    if not named:
        raise ValueError("the explorer needs at least one agent, but got none.")
    return named


def _tables(name: str, agent: Agent) -> dict[str, Any]:
    folded, starts, head = fold(agent), unsorted_starts(agent), ordered_head(agent)
    right = agent.task.correct(starts.ranks)[np.arange(len(starts.ranks)), agent.act(starts.ranks)]
    accuracy = share_text(right.mean()) + ("" if starts.exhaustive else " (sampled)")
    order = f"{head.order:.2f}" + ("" if head.orientation > 0 else " (reversed)")
    return {
        "name": name,
        "detail": f"width {agent.network.architecture.d_model}, accuracy {accuracy}, order {order}",
        "moves": agent.task.table.tolist(),
        "swaps": agent.task.swaps.tolist(),
        "head": head.place,
        "orientation": head.orientation,
        "qk": folded.qk.tolist(),
        "ov": folded.ov.tolist(),
        "direct": folded.direct.tolist(),
    }
