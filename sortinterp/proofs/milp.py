"""Proving a one-layer, one-head agent right with a mixed-integer solver, a case at a time.

Let x[t, j] be 1 where token t stands at position j. Multiplied by the softmax's denominator, which is positive, the
lead of one logit over another is linear in x. So is the demand that a pair be in order. The program's solutions
include every error that the agent makes in a case.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from sortinterp.cores import available_cores
from sortinterp.models.folding import Folded
from sortinterp.progress import progress_bar
from sortinterp.proofs.search import CounterexampleSearch

Cells = Bool[np.ndarray, "token position"]


@dataclass(frozen=True, eq=False)
class Case:
    """Inputs on which a swap must not be chosen if its pair is in order.

    Attributes:
        last: The last token of every input.
        action: The swap.
        allowed: The cells that an input may use.
        placed: Cells that every input uses. No other cell of their rows and columns is allowed.
        needed: Cells of which an input uses at least one, unless every token is placed. None of them is placed.
        excluded: Inputs that are left out, since the agent has been run on them.
    """

    last: int
    action: int
    allowed: Cells
    placed: Cells
    needed: Cells
    excluded: tuple[tuple[int, ...], ...] = ()

    @property
    def is_empty(self) -> bool:
        """Whether some token has no position left, or some position no token."""
        return not (self.allowed.any(axis=0).all() and self.allowed.any(axis=1).all())

    @property
    def only_input(self) -> tuple[int, ...] | None:
        """The case's one input, if every token is placed."""
        return tuple(self.placed.argmax(axis=0).tolist()) if self.placed.any(axis=0).all() else None

    def placing(self, token: int, position: int) -> Case:
        """The inputs with this token at this position, which meets any need."""
        allowed, placed = self.allowed.copy(), self.placed.copy()
        allowed[token], allowed[:, position] = False, False
        allowed[token, position] = placed[token, position] = True
        return dataclasses.replace(self, allowed=allowed, placed=placed, needed=allowed & ~placed)

    def without(self, tokens: tuple[int, ...]) -> Case:
        return dataclasses.replace(self, excluded=(*self.excluded, tokens))


def first_cases(length: int) -> list[Case]:
    """A case for each last token and swap. High last tokens come first, since nearly sorted inputs end in them."""
    every = np.ones((length, length), bool)
    return [
        Case(last, action, every, ~every, every).placing(last, length - 1)
        for last in reversed(range(length))
        for action in range(length - 1)
    ]


def cell_scores(folded: Folded, last: int) -> Float[np.ndarray, "token position"]:
    """The attention score of each cell, in an input that ends in `last`."""
    by_token, by_position = folded.qk[0, last].reshape(2, -1)
    return by_token[:, None] + by_position


def split(folded: Folded, case: Case) -> list[Case]:
    """Divide a case by whether an input uses one of the most attended cells that are still open.

    Where it does, the softmax's denominator cannot be small beside the largest coefficient. Where it does not, those
    large coefficients are gone. So both parts are better scaled. The case must have a token that is not placed.
    """
    cells = np.argwhere(case.needed)
    if len(cells) <= 1:
        return [case.placing(*cell) for cell in cells]
    scores = cell_scores(folded, case.last)[case.needed]
    count = np.clip((scores > (scores.max() + scores.min()) / 2).sum(), 1, len(cells) // 2)
    top = np.zeros_like(case.needed)
    top[tuple(cells[np.argsort(-scores, kind="stable")[:count]].T)] = True
    using = dataclasses.replace(case, needed=top)
    avoiding = dataclasses.replace(case, allowed=case.allowed & ~top, needed=case.needed & ~top)
    return [split(folded, part)[0] if part.needed.sum() == 1 else part for part in (avoiding, using)]


# Every inequality is loosened, so that rounding and the solver's tolerances add solutions and take none away.
_LOGIT_SLACK = 1e-9  # times the size of the tables: far above the rounding of a float64 forward pass
_ROW_SLACK = 1e-5  # with a row's largest coefficient at 1: ten times the solver's feasibility tolerance
_LEAST_COEFFICIENT = 1e-6  # smaller ones are rounded upwards here, since the solver might drop them
_NODE_LIMIT = 200  # a count and not a time, so that a proof takes the same course on a busy machine


class Outcome(enum.Enum):
    """How a solve ends if it gives no permutation."""

    INFEASIBLE = enum.auto()
    UNDECIDED = enum.auto()


def solve(folded: Folded, case: Case, seconds: float) -> tuple[int, ...] | Outcome:
    """An unsorted input of the case on which its swap is wrong and, to within the slack, has the top logit."""
    if case.is_empty:
        return Outcome.INFEASIBLE
    count = int(case.allowed.sum())
    result = milp(
        np.zeros(count),
        integrality=np.ones(count),
        bounds=Bounds(0, 1),
        constraints=[_wrong_swap(case), _top_logit(folded, case), _within(case)],
        # HiGHS gives each thread that calls it a pool of its own, of half the cores unless told otherwise.
        options={"time_limit": seconds, "node_limit": _NODE_LIMIT, "presolve": False, "threads": 1},
    )
    if result.x is None:
        # SciPy gives status 2 to a malformed model too, and that proves nothing.
        is_infeasible = result.status == 2 and "infeasible" in result.message.lower()
        return Outcome.INFEASIBLE if is_infeasible else Outcome.UNDECIDED
    x = np.zeros(case.allowed.shape)
    x[case.allowed] = result.x
    tokens = tuple(x.argmax(axis=0).tolist())
    return tokens if len(set(tokens)) == len(tokens) else Outcome.UNDECIDED


def _top_logit(folded: Folded, case: Case) -> LinearConstraint:
    """The case's swap leads each rival. The placed cells make a constant, so that the others set each row's scale."""
    tokens, positions = np.nonzero(case.allowed)
    ov, direct = folded.ov[0], folded.direct[case.last]
    values = (direct + ov[tokens] + ov[folded.length + positions]).T
    slack = _LOGIT_SLACK * (np.abs(direct).max() + np.abs(ov).max())
    leads = np.delete(values[case.action] - values, case.action, axis=0) + slack
    scores, is_placed = cell_scores(folded, case.last)[case.allowed], case.placed[case.allowed]
    terms = leads * np.exp(scores - scores.max())
    constants, rows = terms[:, is_placed].sum(axis=1), np.where(is_placed, 0, terms)
    scales = np.maximum(np.abs(rows).max(axis=1, initial=0), slack or 1)
    rows /= scales[:, None]
    reach = folded.length + 1  # more than a row can sum to, so a constant beyond it says no more than it does
    low = np.clip(-constants / scales, -reach, reach) - _ROW_SLACK
    return LinearConstraint(np.where(np.abs(rows) < _LEAST_COEFFICIENT, (rows > 0) * _LEAST_COEFFICIENT, rows), low)


def _wrong_swap(case: Case) -> LinearConstraint:
    rows, low, high = _wrong_swap_over_all_cells(len(case.allowed), case.action)
    return LinearConstraint(rows[:, np.flatnonzero(case.allowed)], low, high)


@functools.lru_cache(maxsize=64)
def _wrong_swap_over_all_cells(
    length: int, action: int
) -> tuple[sparse.csc_array, Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
    """Rows, with their bounds, which say that x is a permutation, not the sorted one, with pair `action` in order."""
    identity, ones = np.eye(length), np.ones((1, length))
    at_least, above = np.triu(np.ones((length, length))), np.triu(np.ones((length, length)), 1)
    in_order = np.kron(above, identity[[action + 1]]) - np.kron(at_least, identity[[action]])  # left >= k: right > k
    rows = np.vstack([np.kron(identity, ones), np.kron(ones, identity), in_order, identity.reshape(1, -1)])
    low = np.concatenate([np.ones(2 * length), np.zeros(length + 1)])
    high = np.concatenate([np.ones(3 * length), [length - 2]])
    return sparse.csc_array(rows), low, high


def _within(case: Case) -> LinearConstraint:
    """The input uses a needed cell, and differs from each excluded one, which takes two items out of place."""
    length = len(case.allowed)
    excluded = [np.arange(length)[:, None] == np.array(tokens) for tokens in case.excluded]
    rows = np.array([case.needed, *excluded], float)[:, case.allowed]
    low = [case.needed.any(), *[0] * len(excluded)]
    return LinearConstraint(rows, low, [length, *[length - 2] * len(excluded)])


_LONGEST_SOLVE = 10.0  # seconds; a solve cannot be interrupted, so this is how long a thread can outlive Ctrl-C
_TICK_SECONDS = 0.1


def prove(
    folded: Folded, search: CounterexampleSearch, deadline: float, workers: int | None, progress: bool | None
) -> float:
    """The share of the cases that were closed. Any counterexample is left in `search`.

    Results are read in the order of the cases, so the number of workers does not change which one is found.
    """
    # SciPy passes `threads` on, and warns that it does. The filter stays, since a thread can outlive this call.
    warnings.filterwarnings("ignore", r"Unrecognized options detected: \{'threads'\}", RuntimeWarning, __name__)
    cases = first_cases(folded.length)
    searches = [CounterexampleSearch(search.task, search.policy) for _ in cases]
    wanted = [True] * len(cases)

    def work(index: int) -> bool:
        closed = close(
            folded, cases[index], searches[index], lambda: deadline - time.monotonic() if wanted[index] else 0
        )
        if searches[index].counterexample is not None:
            wanted[index:] = [False] * (len(cases) - index)
        return closed

    pool, closed = ThreadPoolExecutor(workers or available_cores(), "sortinterp"), 0
    try:
        with progress_bar(len(cases), "proving", "case", progress, leave=False) as bar:
            for future, part in zip([pool.submit(work, i) for i in range(len(cases))], searches, strict=True):
                closed += _result(future, deadline)
                search.include(part)
                if search.counterexample is not None:
                    break
                bar.update(1)
    finally:
        wanted[:] = [False] * len(cases)
        pool.shutdown(wait=False, cancel_futures=True)
    return closed / len(cases)


def _result(future: Future[bool], deadline: float) -> bool:
    """Wait in short spells, since on some systems Ctrl-C cannot break a long one."""
    while not future.done() and time.monotonic() < deadline:
        wait([future], _TICK_SECONDS)
    return future.done() and future.result()


def close(folded: Folded, case: Case, search: CounterexampleSearch, seconds_left: Callable[[], float]) -> bool:
    """Whether the case was shown to hold no error. Each error that the solver proposes is run through the agent."""
    pending = [case]
    while pending:
        if (seconds := seconds_left()) <= 0:
            return False
        case = pending.pop()
        found = case.only_input or solve(folded, case, min(seconds, _LONGEST_SOLVE))
        if isinstance(found, tuple) and list(found) != sorted(found):
            search.run(np.array([found]))
            if search.counterexample is not None:
                return False
            case = case.without(found)
        if found is not Outcome.INFEASIBLE and case.only_input is None:
            pending += split(folded, case)
    return True
