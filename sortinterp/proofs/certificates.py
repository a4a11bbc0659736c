"""Proving that an agent is right on every input, or finding one on which it is wrong."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sortinterp import checks
from sortinterp.models.agent import Agent
from sortinterp.models.folding import fold, folding_obstacle
from sortinterp.probes.hooks import probed_agent
from sortinterp.probes.tables import long_table
from sortinterp.progress import progress_bar
from sortinterp.proofs.search import CounterexampleSearch, climb_from_samples
from sortinterp.tasks.permutations import MAX_LISTED_LENGTH, permutation_chunks

if TYPE_CHECKING:
    import pandas as pd

METHODS = ("enumeration", "search", "solver")
MAX_ENUMERATED_LENGTH = 12  # when asked for; it takes minutes
MAX_WORKERS = 1024


@dataclass(frozen=True)
class Certificate:
    """Whether an agent's move is right on every unsorted input. It is true in an `if` only where that is proved.

    Every right move lowers the distance by one, so an agent that holds sorts every input, in the fewest moves.

    Attributes:
        holds: True if the agent is always right, False if it is not, None if that was not decided.
        counterexample: A permutation on which the agent makes a wrong move; None if none was found.
        method: The method that decided it, or the last that was tried: `"enumeration"`, `"search"` or `"solver"`.
        checked: The number of inputs that were run. Only enumeration runs them all.
        margin: The least lead, over those inputs, of the best right move's logit over the best wrong move's. If it is
            as small as float32's rounding, another device or precision may choose otherwise. Inputs that were not
            run may have a lower one.
        completed: The share of the proof that was done: of the inputs for enumeration, of the cases for the solver.
    """

    holds: bool | None
    counterexample: list[int] | None
    method: str
    checked: int
    margin: float
    completed: float

    def __bool__(self) -> bool:
        return self.holds is True

    def to_frame(self) -> pd.DataFrame:
        """A number a row, as `metric` and `value`: `holds` (1, 0 or NaN), `checked`, `margin` and `completed`."""
        return long_table([], [{name: getattr(self, name) for name in ("holds", "checked", "margin", "completed")}])


def certify(
    agent: Any,
    *,
    method: str | None = None,
    time_limit: float | None = 600,
    workers: int | None = None,
    progress: bool | None = None,
) -> Certificate:
    """Prove that an agent's move is right on every unsorted permutation, or find one on which it is wrong.

    Up to length 10 every permutation is run, and any hooks on the model act. Beyond that, a quick search for a
    counterexample comes first, and then a mixed-integer solver, which needs adjacent swaps, one layer, one head
    and no hooks. A task with noise or hidden items is refused, since no agent is right on every observation.

    Args:
        agent: An agent, or a `HookedTransformer` of the shape of one.
        method: One method alone: `"enumeration"` (up to length 12), `"solver"`, or `"search"`, which serves any
            agent but can only refute.
        time_limit: The seconds after which to give up, with `holds` as None. None sets no limit.
        workers: The solver's threads; one for each core unless given.
        progress: Whether to show a bar; by default only in a terminal or notebook.

    Example:
        >>> certificate = si.certify(si.reference_agent(length=6))
        >>> certificate.holds, certificate.checked
        (True, 719)
        >>> certificate = si.certify(si.reference_agent(length=12))
        >>> certificate.holds, certificate.method
        (True, 'solver')
    """
    subject = probed_agent(agent)
    methods, deadline, workers = chosen_methods(subject, method), deadline_after(time_limit), checked_workers(workers)
    return certify_by(subject, methods, deadline, workers, progress)


def chosen_methods(agent: Agent, method: str | None = None) -> tuple[str, ...]:
    """The methods to try in turn, unless one of them cannot serve this agent."""
    task = agent.swap_task
    if task.is_noisy:
        raise ValueError(
            f"no agent is right on every observation of {task.describe()}, so there is nothing to prove. For the same "
            "moves with every item in view, pass agent.on(dataclasses.replace(agent.task, noise=0, hidden=0))."
        )
    by_default = ("enumeration",) if agent.length <= MAX_LISTED_LENGTH else ("search", "solver")
    methods = by_default if method is None else (checks.one_of("method", method, METHODS),)
    can_enumerate = agent.length <= MAX_ENUMERATED_LENGTH
    if "enumeration" in methods and not can_enumerate:
        raise ValueError(
            f"length {agent.length} has {math.factorial(agent.length) - 1:,} unsorted permutations, and the limit for "
            f"enumeration is length {MAX_ENUMERATED_LENGTH}. Leave method out."
        )
    if "solver" in methods and (obstacle := _solver_obstacle(agent)):
        raise ValueError(
            f"the solver cannot prove this agent of length {agent.length}: {obstacle}. It needs adjacent swaps, one "
            'attention-only layer, one head, no norm and no hooks. certify(agent, method="search") looks for a '
            "counterexample" + (', and method="enumeration" runs every input.' if can_enumerate else ".")
        )
    return methods


def _solver_obstacle(agent: Agent) -> str | None:
    if not agent.swap_task.is_plain:
        return f"it sorts {agent.task.describe()}"
    if obstacle := folding_obstacle(agent):
        return obstacle
    heads = agent.network.architecture.n_heads
    return f"it has {heads} heads" if heads > 1 else None


def deadline_after(time_limit: Any) -> float:
    """The reading of `time.monotonic` at which a time limit that starts now is reached."""
    if time_limit is None or (isinstance(time_limit, float) and time_limit == math.inf):
        return math.inf
    return time.monotonic() + checks.real("time_limit", time_limit, 0)


def checked_workers(workers: Any) -> int | None:
    return None if workers is None else checks.whole("workers", workers, 1, MAX_WORKERS)


def certify_by(
    agent: Agent, methods: tuple[str, ...], deadline: float, workers: int | None, progress: bool | None
) -> Certificate:
    """`certify`, with its arguments already checked."""
    search, completed = CounterexampleSearch(agent.swap_task, agent.policy()), 0.0
    for method in methods:
        if method == "enumeration":
            completed = _enumerate(search, agent.length, deadline, progress)
        elif method == "search":
            climb_from_samples(search, lambda: time.monotonic() >= deadline)
        else:
            from sortinterp.proofs.milp import prove  # SciPy's optimisers are slow to import

            completed = prove(fold(agent), search, deadline, workers, progress)
        if search.counterexample is not None:
            break
    holds = False if search.counterexample is not None else (completed == 1 or None)
    return Certificate(holds, search.counterexample, method, search.checked, search.margin, completed)


def _enumerate(search: CounterexampleSearch, length: int, deadline: float, progress: bool | None) -> float:
    """Run the permutations in lexicographic order, as far as the first error. Returns the share that were run."""
    total = math.factorial(length) - 1
    with progress_bar(total, "certifying", "input", progress, delay=0 if progress else 2, leave=False) as bar:
        for ranks in permutation_chunks(length):
            if search.counterexample is not None or time.monotonic() >= deadline:
                break
            bar.update(len(search.run(ranks, to_first_error=True)))
    return search.checked / total
