"""The mixed-integer programme whose solutions include every error that a one-layer, one-head agent makes in a case.

Let x[t, j] be 1 where token t stands at position j. Multiplied by the softmax's denominator, which is positive, the
lead of one logit over another is linear in x. So is the demand that a pair be in order.
"""

from __future__ import annotations

import enum
import functools

import numpy as np
from jaxtyping import Float
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from sortinterp.models.folding import Folded
from sortinterp.probes.cases import Case, cell_scores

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
        options={"time_limit": seconds, "node_limit": _NODE_LIMIT, "presolve": False},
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
