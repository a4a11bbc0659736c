"""Causal tests of the two observations: does the order in attention cause the agent's choice?"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Int

from sortinterp import checks
from sortinterp.models.agent import Agent
from sortinterp.probes.agents.alterations import Actions, Ranks, Rows, alterations
from sortinterp.probes.agents.controls import raw_orders
from sortinterp.probes.agents.observations import is_correct, orientation
from sortinterp.probes.hooks import probed_agent
from sortinterp.probes.inputs import unsorted_starts
from sortinterp.probes.patching.pairs import other_inputs

if TYPE_CHECKING:
    import pandas as pd

_TESTS = {
    "baseline": "the agent as it is",
    "qk_token_only": "keys see only tokens",
    "qk_position_only": "keys see only positions",
    "ov_token_only": "values see only tokens",
    "ov_position_only": "values see only positions",
    "transplant": "the last attention row of another input",
    "ideal_row": "the row's weights, put in token order",
    "shuffled_row": "the row's weights, in random order",
}


def causal_tests(agent: Any, inputs: Any = None, *, seed: int = 0) -> pd.DataFrame:
    """Alter an agent's attention in seven ways, and see which swaps it then chooses.

    If attention holds the order and the swap is read from its gaps, accuracy survives `qk_token_only`,
    `ov_position_only` and `ideal_row`, falls in the other tests, and follows the donor in `transplant`.
    A path is removed by putting the mean embedding in its place. Each test acts on all heads and layers at once.

    Args:
        agent: An agent, or a `HookedTransformer` of the shape of one.
        inputs: As in `evaluate`.
        seed: The seed of the donors and the shuffles.

    Returns:
        A row for each `test`, with its `accuracy`, its `agreement` with the unaltered choice, and a `description`.
        For `transplant`, and for `baseline` as its null, `donor_accuracy` is the share of swaps that are right for
        the other input, and `donor_agreement` the share that the agent chooses on that input.

    Example:
        >>> tests = si.causal_tests(si.reference_agent(length=6)).set_index("test")
        >>> tests.accuracy[["ov_position_only", "ov_token_only"]].round(1).tolist()
        [1.0, 0.5]
        >>> float(tests.donor_accuracy["transplant"])
        1.0
    """
    import pandas as pd

    subject, generator = probed_agent(agent), np.random.default_rng(checks.seed(seed))
    ranks = unsorted_starts(subject, inputs).ranks
    donors = other_inputs(subject.adapter, ranks, generator)
    choices = _choices(subject, ranks, donors, shuffles=generator.permuted(ranks, axis=1))

    def shares(test: str, on: Ranks, beside: str) -> tuple[float, float]:
        return is_correct(on, choices[test]).mean(), (choices[test] == choices[beside]).mean()

    missing = (np.nan, np.nan)
    rows = [
        (
            test,
            *(shares(test, ranks, "baseline") if test in choices else missing),
            *(shares(test, donors, "donor") if test in ("baseline", "transplant") else missing),
            description,
        )
        for test, description in _TESTS.items()
    ]
    columns = ["test", "accuracy", "agreement", "donor_accuracy", "donor_agreement", "description"]
    return pd.DataFrame(rows, columns=columns)


def _choices(agent: Agent, ranks: Ranks, donors: Ranks, shuffles: Ranks) -> dict[str, Actions]:
    """The swaps under each test that applies, and under `donor` those chosen on the donors."""
    rising = np.array([orientation(raw) > 0 for raw in raw_orders(agent, ranks)])
    altered, parts = alterations(agent), []
    for chunk in altered.chunks(ranks):
        own = ranks[chunk]
        (baseline, rows), (donor, donor_rows) = altered.unaltered(own), altered.unaltered(donors[chunk])
        part = {"baseline": baseline, "donor": donor, "transplant": altered.with_rows(own, donor_rows)}
        for circuit, path in itertools.product(("qk", "ov"), ("token", "position")):
            if (actions := altered.with_one_path(own, circuit, path)) is not None:
                part[f"{circuit}_{path}_only"] = actions
        part["ideal_row"] = altered.with_rows(own, _rearranged(rows, own, rising))
        part["shuffled_row"] = altered.with_rows(own, _rearranged(rows, shuffles[chunk], rising))
        parts.append(part)
    return {test: np.concatenate([part[test] for part in parts]) for test in parts[0]}


def _rearranged(rows: Rows, order: Int[np.ndarray, "batch length"], rising: Bool[np.ndarray, " head"]) -> Rows:
    """The same weights, made to rise or fall with `order`. That keeps each row's sharpness, and its weight on BOS."""
    length = order.shape[1]
    places = np.where(rising[:, None], order[:, None], length - 1 - order[:, None])
    result = rows.copy()
    result[..., -length:] = np.take_along_axis(np.sort(rows[..., -length:]), places, axis=2)
    return result
