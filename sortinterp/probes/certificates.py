"""Proving that an agent is right on every input, or finding one on which it is wrong."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from sortinterp.models.agent import Agent
from sortinterp.probes.hooks import checked_logits, probed_agent
from sortinterp.probes.metrics import inputs_last, is_correct
from sortinterp.progress import progress_bar
from sortinterp.tasks.permutations import MAX_LISTED_LENGTH, descents, permutation_chunks


@dataclass(frozen=True)
class Certificate:
    """Whether an agent's swap is right on every unsorted input. It is true in an `if` only where that is proved.

    Every right swap removes one inversion, so an agent that holds sorts every input, in the fewest swaps.

    Attributes:
        holds: True if the agent is always right, False if it is not, None if that was not decided.
        counterexample: A permutation on which the agent swaps a pair that is in order; None if none was found.
        method: How it was decided.
        checked: The number of inputs that were run, up to and including any counterexample.
        margin: The least lead, over those inputs, of the best right swap's logit over the best wrong swap's. If it is
            as small as float32's rounding, another device or precision may choose otherwise.
    """

    holds: bool | None
    counterexample: list[int] | None
    method: str
    checked: int
    margin: float

    def __bool__(self) -> bool:
        return self.holds is True


def certify(agent: Any) -> Certificate:
    """Check an agent's swap on every unsorted permutation, up to length 10. Any hooks on the model act.

    Args:
        agent: An agent, or a `HookedTransformer` of the shape of one.

    Example:
        >>> certificate = si.certify(si.reference_agent(length=6))
        >>> certificate.holds, certificate.checked
        (True, 719)
    """
    subject = probed_agent(agent)
    if subject.length > MAX_LISTED_LENGTH:
        raise ValueError(
            f"certify runs every permutation, and its limit is length {MAX_LISTED_LENGTH}, but this agent has length "
            f"{subject.length}. Use sortinterp.evaluate or sortinterp.failures to test it on samples."
        )
    return by_enumeration(subject)


def by_enumeration(agent: Agent) -> Certificate:
    """Run the permutations in lexicographic order, and stop at the first error."""
    policy, checked, margin = agent.policy(), 0, math.inf
    with progress_bar(math.factorial(agent.length) - 1, "certifying", "input", delay=2, leave=False) as bar:
        for ranks in permutation_chunks(agent.length):
            logits = checked_logits(policy(ranks))
            errors = np.flatnonzero(~is_correct(ranks, logits.argmax(axis=1)))
            seen = int(errors[0]) + 1 if len(errors) else len(ranks)
            checked, margin = checked + seen, min(margin, float(margins(ranks[:seen], logits[:seen]).min()))
            if len(errors):
                return Certificate(False, ranks[errors[0]].tolist(), "enumeration", checked, margin)
            bar.update(seen)
    return Certificate(True, None, "enumeration", checked, margin)


def margins(
    ranks: Int[np.ndarray, "batch length"], logits: Float[np.ndarray, "batch swap"]
) -> Float[np.ndarray, " batch"]:
    """The lead of the best right swap's logit over the best wrong swap's; infinite where every swap is right."""
    right, values = inputs_last(descents(ranks)), inputs_last(logits)
    return np.where(right, values, -np.inf).max(axis=0) - np.where(right, -np.inf, values).max(axis=0)
